#include "support/document.h"

#include <gmock/gmock.h>

#include "sluice/error.h"

namespace sluice {
namespace {

using testing::HasSubstr;

int64_t size_in(std::string_view text) {
  return Document::parse(text, "f").root()["size"].integer();
}

std::string complaint_about(std::string_view text) {
  try {
    size_in(text);
  } catch (const InputError& error) {
    return error.what();
  }
  return {};
}

TEST(Document, ReadsFilesAsPeopleSaveThem) {
  for (const char* text : {"size: 1000", "\xEF\xBB\xBFsize: 1e3\r\n", "a: 1\rsize: 1_000\r",
                           "---\nsize: 0x3e8 # bytes\n---\n", "a: &n 1000\nsize: *n",
                           "{size: 1000.0}", "\xEF\xBB\xBF{\r\n\t\"size\": 1E3\r\n}\r\n",
                           "// note\n{\"size\": \"1000\"}", "{\"size\": 1000,}"})
    EXPECT_EQ(size_in(text), 1000) << text;

  std::string wide = "\xFF\xFE";
  for (const char letter : std::string("size: 1000")) wide += {letter, '\0'};
  EXPECT_EQ(size_in(wide), 1000);
}

TEST(Document, SaysWhereAMistakeIs) {
  EXPECT_EQ(complaint_about("size: 1.5"), "f: size: expected a whole number, not '1.5'");
  EXPECT_EQ(complaint_about("other: 1"), "f: size: missing; expected a whole number");
  EXPECT_EQ(complaint_about("a: [{b: 1, b: 2}]"), "f: a[0]: 'b' is given twice");
  EXPECT_EQ(complaint_about(" \n"), "f: it is empty");
  EXPECT_THAT(complaint_about("size: 1e30"), HasSubstr("expected a number from"));
  EXPECT_THAT(complaint_about("{\n\"size\": 1"),
              HasSubstr("not valid JSON: parse error at line 2"));
  EXPECT_THAT(complaint_about("size: 1\n  b: 2"), HasSubstr("not valid YAML: line 2"));
  EXPECT_THAT(complaint_about("size: 1\n---\nsize: 2"), HasSubstr("second document"));
  EXPECT_THAT(complaint_about("a:\n\tb: 1"), HasSubstr("not tabs"));
  EXPECT_THAT(complaint_about("[1]"), HasSubstr("expected keys and values, not a list"));
  EXPECT_THAT(complaint_about(","), HasSubstr("not valid YAML"));
}

TEST(Document, HasLimits) {
  EXPECT_THAT(complaint_about("{\"a\":" + std::string(100000, '[')), HasSubstr("64 levels"));
  EXPECT_THAT(complaint_about("a: &a [*a]"), HasSubstr("inside the value"));
  std::string doubling = "a: &a [1]\n";
  for (char name = 'b'; name <= 'z'; ++name) {
    const std::string previous{'*', char(name - 1)};
    doubling += std::string{name, ':', ' ', '&', name} + " [" + previous + ", " + previous + "]\n";
  }
  EXPECT_THAT(complaint_about(doubling), HasSubstr("aliases expand"));
}

TEST(Document, StreamsLongArrays) {
  std::vector<int64_t> seen;
  const Document rest =
      Document::stream_json(R"({"a": "x", "rows": [{"n": 1}, {"n": 2}], "z": "y"})", "f", {"rows"},
                            [&](Value row) { seen.push_back(row["n"].integer()); });
  EXPECT_THAT(seen, testing::ElementsAre(1, 2));
  EXPECT_TRUE(rest.root()["rows"].items().empty());
  EXPECT_EQ(rest.root()["a"].text(), "x");
  EXPECT_EQ(rest.root()["z"].text(), "y");
}

}  // namespace
}  // namespace sluice
