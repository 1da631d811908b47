#pragma once

#include <sstream>
#include <stdexcept>
#include <string_view>

namespace trt_plugins {

// Bad input or a failed launch. Each host turns it into its own kind of error.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

// As much of a user's text as a message quotes.
inline std::string_view excerpt(std::string_view text) { return text.substr(0, 64); }

// Runs body(), and puts `name` in front of any error from it.
template <class Body>
auto naming(const char* name, Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    fail(name, ": ", error.what());
  }
}

}  // namespace trt_plugins
