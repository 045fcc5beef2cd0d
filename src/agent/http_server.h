#pragma once

#include <functional>
#include <list>
#include <map>
#include <string>

#include "share/clock.h"
#include "support/files.h"

namespace sluice::agent {

struct Page {
  bool is_healthy = true;  // Or else its status is 503.
  std::string text;
};

// Serves plain text to GET and HEAD, one request to a connection. It never waits for any one peer.
class HttpServer {
 public:
  using Pages = std::map<std::string, std::function<Page()>, std::less<>>;

  // "HOST:PORT", "[HOST]:PORT", ":PORT" for every address, or "none". Port 0 is any free one.
  explicit HttpServer(const std::string& address);

  // With the port that it got.
  std::string address() const;
  // Until `stop` can be read.
  void serve(const Pages& pages, const Descriptor& stop);

 private:
  struct Connection {
    enum Phase { kReading, kWriting, kClosing };

    Descriptor socket;
    share::Nanos deadline;
    Phase phase = kReading;
    std::string text;  // The request so far, and then what is left of the response.

    // False when it is over.
    bool advance(const Pages& pages);
  };

  void accept_one();

  Descriptor listener_;
  std::list<Connection> connections_;  // The oldest first.
};

}  // namespace sluice::agent
