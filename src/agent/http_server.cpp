#include "agent/http_server.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include "support/error.h"
#include "support/text.h"

namespace sluice::agent {
namespace {

using namespace std::chrono_literals;

constexpr size_t kLongestRequest = 8192;
constexpr size_t kMostConnections = 64;  // Another displaces the oldest.
constexpr share::Nanos kLongestConnection = 5s;

std::string response(std::string_view status, std::string_view body, bool sends_body = true) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
      status, body.size(), sends_body ? body : "");
}

// Nothing while more of the request has to come.
std::optional<std::string> respond(std::string_view request, const HttpServer::Pages& pages) {
  if (request.size() > kLongestRequest)
    return response("431 Request Header Fields Too Large", "a request may have 8 KiB\n");
  const size_t line_end = request.find('\n');
  const auto words = split_words(request.substr(0, line_end), " \r");
  const bool is_whole = line_end != request.npos;
  if (request[0] < 'A' || request[0] > 'Z' ||
      (is_whole && (words.size() != 3 || !words[2].starts_with("HTTP/1."))))
    return response("400 Bad Request", "this is plain HTTP/1\n");
  if (!is_whole) return std::nullopt;

  const bool is_get = words[0] == "GET";
  if (!is_get && words[0] != "HEAD") return response("405 Method Not Allowed", "use GET\n");
  const auto found = pages.find(words[1].substr(0, words[1].find('?')));
  if (found == pages.end()) return response("404 Not Found", "no such page\n", is_get);
  if (request.find("\n\r\n") == request.npos && request.find("\n\n") == request.npos)
    return std::nullopt;
  const Page page = found->second();
  return response(page.is_healthy ? "200 OK" : "503 Service Unavailable", page.text, is_get);
}

Descriptor listen_on(const std::string& address) {
  const size_t colon = address.rfind(':');
  const std::string port = address.substr(colon + 1);
  if (colon == address.npos || !parse_number<uint16_t>(port))
    fail("--listen: expected HOST:PORT or none, not '{}'", address);
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  // IPv6's wildcard takes IPv4 too, where the machine has both.
  const bool has_ipv6 = bool(Descriptor(socket(AF_INET6, SOCK_STREAM, 0)));
  if (host.empty()) host = has_ipv6 ? "::" : "0.0.0.0";
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &wanted, &found))
    fail("can't listen on {}: {}", address, gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owned(found, freeaddrinfo);

  Descriptor listener(socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1, off = 0;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (bind(listener.get(), found->ai_addr, found->ai_addrlen) || listen(listener.get(), SOMAXCONN))
    fail_with_errno<InputError>("can't listen on " + address);
  return listener;
}

}  // namespace

HttpServer::HttpServer(const std::string& address)
    : listener_(address == "none" ? Descriptor() : listen_on(address)) {}

std::string HttpServer::address() const {
  if (!listener_) return "none";
  sockaddr_storage storage{};
  auto* name = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
  getsockname(listener_.get(), name, &size);
  getnameinfo(name, size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
  return fmt::format(fmt::runtime(name->sa_family == AF_INET6 ? "[{}]:{}" : "{}:{}"), host, port);
}

void HttpServer::serve(const Pages& pages, const Descriptor& stop) {
  constexpr int kDeadlineCheckMs = 250;
  while (true) {
    std::vector<pollfd> watched{{stop.get(), POLLIN}, {listener_.get(), POLLIN}};
    for (const Connection& each : connections_)
      watched.push_back({each.socket.get(), short(each.phase == each.kWriting ? POLLOUT : POLLIN)});
    poll(watched.data(), watched.size(), connections_.empty() ? -1 : kDeadlineCheckMs);
    if (watched[0].revents) return;

    const share::Nanos now = share::system_clock().now();
    auto events = watched.begin() + 2;
    for (auto each = connections_.begin(); each != connections_.end(); ++events) {
      const bool goes_on = now < each->deadline && (!events->revents || each->advance(pages));
      each = goes_on ? std::next(each) : connections_.erase(each);
    }
    if (watched[1].revents) accept_one();
  }
}

void HttpServer::accept_one() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket) return;
  if (connections_.size() == kMostConnections) connections_.pop_front();
  connections_.push_back({std::move(socket), share::system_clock().now() + kLongestConnection});
}

bool HttpServer::Connection::advance(const Pages& pages) {
  if (phase == kWriting) {
    const ssize_t sent = send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN;
    if (!text.erase(0, sent).empty()) return true;
    // To close with some of the request unread would reset the connection, and lose the response.
    phase = kClosing;
    return shutdown(socket.get(), SHUT_WR) == 0;
  }

  char buffer[4096];
  const ssize_t received = recv(socket.get(), buffer, sizeof buffer, 0);
  if (received <= 0) return received < 0 && errno == EAGAIN;
  if (phase == kClosing) return true;
  if (auto answer = respond(text.append(buffer, received), pages)) {
    text = std::move(*answer);
    phase = kWriting;
  }
  return true;
}

}  // namespace sluice::agent
