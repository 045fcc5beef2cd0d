#include "support/text.h"

#include <iconv.h>

#include <algorithm>
#include <locale>
#include <numeric>
#include <utility>

#include "support/error.h"

namespace sluice {
namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter != b[j - 1]);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string_view> split_words(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != text.npos;) {
    words.push_back(text.substr(at, text.find_first_of(separators, at) - at));
    at += words.back().size();
  }
  return words;
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = std::tolower(letter, std::locale::classic());
  return lower;
}

std::string_view decode_text(std::string_view text, const std::string& origin,
                             std::string& storage) {
  if (text.starts_with("\xEF\xBB\xBF")) return text.substr(3);
  if (!text.starts_with("\xFE\xFF") && !text.starts_with("\xFF\xFE")) return text;

  storage.resize(text.size() / 2 * 3);
  const iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) fail_with_errno(origin + ": can't read UTF-16");
  char *from = const_cast<char*>(text.data()), *to = storage.data();
  size_t unread = text.size(), room = storage.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) fail("{}: not valid UTF-16", origin);
  storage.resize(storage.size() - room);
  return storage;
}

std::string suggestion(std::string_view word, std::span<const std::string_view> known) {
  size_t best = std::min<size_t>(4, word.size() / 3 + 1) + 1;
  std::string hint;
  for (const std::string_view name : known) {
    if (std::max(name.size(), word.size()) - std::min(name.size(), word.size()) >= best) continue;
    if (const size_t distance = edit_distance(lowercase(word), lowercase(name)); distance < best) {
      best = distance;
      hint = fmt::format(" (did you mean '{}'?)", name);
    }
  }
  return hint;
}

}  // namespace sluice
