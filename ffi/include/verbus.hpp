// verbus for C++17: handles that free themselves, lambdas and exceptions, over verbus.h.
// That header describes each call. A handle must be used and destroyed on the thread that made it.

#ifndef VERBUS_HPP
#define VERBUS_HPP

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>
#if __has_include(<span>) && __cplusplus >= 202002L
#include <span>
#endif

#include "verbus.h"

namespace verbus {

using Timeout = std::chrono::nanoseconds;
inline constexpr Timeout forever = Timeout::max();
using Time = std::chrono::time_point<std::chrono::system_clock, std::chrono::nanoseconds>;

// Thrown for any failure but back-pressure, for which a call returns false or std::nullopt.
class Error : public std::runtime_error {
 public:
  Error(verbus_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  verbus_status status() const noexcept { return status_; }

 private:
  verbus_status status_;
};

// A view of bytes.
class Bytes {
 public:
  Bytes(const void* data, size_t size) : data_(data), size_(size) {}
  Bytes(std::string_view text) : Bytes(text.data(), text.size()) {}
  Bytes(const std::string& text) : Bytes(text.data(), text.size()) {}
  Bytes(const char* text) : Bytes(std::string_view(text)) {}

  // The bytes of a plain struct.
  template <class T>
  static Bytes of(const T& value) {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>);
    return {&value, sizeof value};
  }

  const void* data() const { return data_; }
  size_t size() const { return size_; }
  std::string_view text() const { return {static_cast<const char*>(data_), size_}; }

  // Received bytes as a plain struct, in place. Throws if their size differs.
  template <class T>
  const T& as() const {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= 8);
    if (size_ != sizeof(T)) {
      throw Error(VERBUS_INVALID, std::to_string(size_) + " bytes are not a struct of " + std::to_string(sizeof(T)));
    }
    return *static_cast<const T*>(data_);
  }

 private:
  const void* data_;
  size_t size_;
};

// Identifies one message, even after a bridge has forwarded it.
struct Position : verbus_position {
  bool operator==(const Position& other) const { return stream == other.stream && sequence == other.sequence; }
  bool operator!=(const Position& other) const { return !(*this == other); }

  // The same text as in the other languages.
  std::string text() const {
    char digits[40];
    std::snprintf(digits, sizeof digits, "%016" PRIx64 ":%" PRIu64, stream, sequence);
    return digits;
  }
};

namespace detail {

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(int status) {
  throw Error(static_cast<verbus_status>(status), verbus_last_error());
}

inline int check(int result) {
  if (result < 0) fail(result);
  return result;
}

inline bool accepted(int result) { return result != VERBUS_BACK_PRESSURED && check(result) == 0; }

// A negative timeout becomes 0, since C would take it to mean forever.
inline int64_t ns(Timeout timeout) { return timeout == forever ? VERBUS_FOREVER : timeout.count() < 0 ? 0 : timeout.count(); }

template <class T, int (*end)(T*)>
struct Deleter {
  void operator()(T* handle) const noexcept { end(handle); }
};

template <class T>
class Handle {
 public:
  explicit Handle(T* handle = nullptr) : handle_(handle) {}
  T* get() const { return static_cast<T*>(handle_.get()); }

 protected:
  T* release() { return static_cast<T*>(handle_.release()); }

 private:
  std::unique_ptr<void, Deleter<void, verbus_free>> handle_;
};

template <class T, class... Parameters, class... Arguments>
T* make(int (*create)(Parameters...), Arguments... arguments) {
  T* handle = nullptr;
  check(create(arguments..., &handle));
  return handle;
}

template <class... Parameters, class... Arguments>
uint64_t id_of(int (*start)(Parameters...), Arguments... arguments) {
  uint64_t id = 0;
  check(start(arguments..., &id));
  return id;
}

inline std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> texts;
  for (const auto& text : strings) texts.push_back(text.c_str());
  return texts;
}

// For a struct's field, in which 0 is the default.
inline int64_t ns(std::optional<Timeout> timeout) { return !timeout ? 0 : ns(*timeout) == 0 ? 1 : ns(*timeout); }

// Runs `poll` with `handler` as its callback, which returns an int if the poll can stop. An exception
// stops it, and is thrown again once it has returned, so that it crosses no C frame.
template <class Given, class Handler, class Poll>
size_t dispatch(Handler handler, Poll poll) {
  using Result = std::invoke_result_t<Handler&, const Given&>;
  struct State {
    Handler& handler;
    std::exception_ptr thrown;
  } state{handler, nullptr};
  auto callback = [](void* context, const Given* given) noexcept -> Result {
    auto& own = *static_cast<State*>(context);
    if constexpr (std::is_void_v<Result>) {
      if (own.thrown) return;
    }
    try {
      return own.handler(*given);
    } catch (...) {
      own.thrown = std::current_exception();
      return Result();
    }
  };
  const int result = poll(callback, &state);
  if (state.thrown) std::rethrow_exception(state.thrown);
  return static_cast<size_t>(check(result));
}

// Makes a handler for poll_while of one that never asks to stop.
template <class Handler>
auto always(Handler& handler) {
  return [&](auto&&... given) { return static_cast<void>(handler(std::forward<decltype(given)>(given)...)), true; };
}

}  // namespace detail

// Waits until a poll of any handle has something to do, or a refused send has room.
template <class... Handles>
bool wait_any(Timeout timeout, const Handles&... handles) {
  void* const all[] = {handles.get()...};
  return detail::check(verbus_wait_any(all, sizeof...(handles), detail::ns(timeout))) == 1;
}

namespace detail {

template <class T>
struct Waitable : Handle<T> {
  using Handle<T>::Handle;
  bool wait(Timeout timeout = forever) const { return check(verbus_wait(this->get(), ns(timeout))) == 1; }
};

}  // namespace detail

// Some bytes of a Region. It only names them, and does not count as a use.
using Span = verbus_span;

// Memory of your own to send from, receive into or expose. wait() waits until none of it is in use.
class Region : public detail::Waitable<verbus_region> {
 public:
  // Borrows memory, read-only if it is const. Destroying the region then waits until it is free, and
  // after 30 s calls std::terminate, since the memory might otherwise be freed under a device.
  Region(void* data, size_t size) : Waitable(detail::make<verbus_region>(verbus_region_new, data, size)), data_(data), size_(size) {}
  Region(const void* data, size_t size)
      : Waitable(detail::make<verbus_region>(verbus_region_new_read_only, data, size)), data_(const_cast<void*>(data)), size_(size) {}

  // The same for a std::vector, a std::span, an array, or anything else with data() and size().
  template <class Range, class Element = std::remove_pointer_t<decltype(std::data(std::declval<Range&>()))>>
  explicit Region(Range& elements) : Region(std::data(elements), std::size(elements) * sizeof(Element)) {
    static_assert(std::is_trivially_copyable_v<Element>);
  }

#ifdef __cpp_lib_span
  template <class T, size_t extent>
  explicit Region(std::span<T, extent>&& elements) : Region(elements) {}
#endif

  // Takes the vector. Destroying the region never waits: the memory goes when its last use has ended.
  template <class T, class Allocator>
  explicit Region(std::vector<T, Allocator>&& elements) : Region(elements) {
    owned_ = Owned(new auto(std::move(elements)), [](void* it) noexcept { delete static_cast<std::vector<T, Allocator>*>(it); });
  }

  Region(Region&&) = default;
  Region& operator=(Region other) noexcept {
    std::swap<Waitable>(*this, other), std::swap(data_, other.data_), std::swap(size_, other.size_), owned_.swap(other.owned_);
    return *this;
  }

  ~Region() {
    if (!get()) return;
    if (owned_) {
      // On failure it leaks, which is safe.
      verbus_region_release_later(release(), owned_.get_deleter(), owned_.release());
    } else if (verbus_region_release(get(), 30'000'000'000) == VERBUS_TIMED_OUT) {
      std::fprintf(stderr, "verbus::Region: %s\n", verbus_last_error());
      std::terminate();
    } else {
      release();
    }
  }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

  // These count bytes.
  size_t size() const { return size_; }
  Span span(size_t offset, size_t size) const { return {get(), offset, size}; }
  operator Span() const { return span(0, size_); }

  bool is_free() const { return detail::check(verbus_region_is_free(get())) == 1; }

 private:
  using Owned = std::unique_ptr<void, verbus_on_release>;
  void* data_;
  size_t size_;
  Owned owned_{nullptr, nullptr};
};

namespace detail {

template <class T>
struct Receiver : Waitable<T> {
  using Waitable<T>::Waitable;

  // Posts memory for a message, less its header. See verbus_receive_into().
  void receive_into(Span span, size_t header_size = 0) { check(verbus_receive_into(this->get(), header_size, span)); }
  void cancel_receives() { check(verbus_cancel_receives(this->get())); }
};

template <class Given>
std::optional<Bytes> placed(const Given& given) {
  return given.placed ? std::optional(Bytes(given.placed, given.placed_len)) : std::nullopt;
}

}  // namespace detail

// Names an Exposure to the peer that it was made for. Send it with Bytes::of(token).
struct Token : verbus_token {
  static Token from(Bytes received) {
    Token token{};
    std::memcpy(token.bytes, received.as<verbus_token>().bytes, sizeof token.bytes);
    return token;
  }

  size_t size() const {
    size_t size = 0;
    detail::check(verbus_token_len(this, &size));
    return size;
  }
};

// What the peer may do.
enum class Access { read = VERBUS_READ, write = VERBUS_WRITE, read_write = VERBUS_READ | VERBUS_WRITE };

// Destroying it revokes its token, which is complete when the region is free.
class Exposure : public detail::Handle<verbus_exposure> {
 public:
  const Token& token() const { return token_; }
  void revoke() { detail::check(verbus_free(release())); }

 private:
  friend class Remote;
  Exposure(verbus_exposure* exposure, const Token& token) : Handle(exposure), token_(token) {}
  Token token_;
};

// One transfer of a batch.
inline verbus_transfer get(const Token& token, size_t offset, Span into) { return {VERBUS_READ, token, offset, into}; }
inline verbus_transfer put(const Token& token, size_t offset, Span from) { return {VERBUS_WRITE, token, offset, from}; }

// One end of a connection, for get and put. Each returns the id of its completion, and never waits.
class Remote : public detail::Waitable<verbus_remote> {
 public:
  using Waitable::Waitable;
  using Waitable::get;

  [[nodiscard]] Exposure expose(Span span, Access access = Access::read) {
    Token token{};
    verbus_exposure* exposure = detail::make<verbus_exposure>(verbus_remote_expose, get(), span, static_cast<int>(access), &token);
    return Exposure(exposure, token);
  }

  uint64_t get(const Token& token, size_t offset, Span into) { return detail::id_of(verbus_remote_get, get(), &token, offset, into); }
  uint64_t put(const Token& token, size_t offset, Span from) { return detail::id_of(verbus_remote_put, get(), &token, offset, from); }
  uint64_t batch(const std::vector<verbus_transfer>& transfers) {
    return detail::id_of(verbus_remote_batch, get(), transfers.data(), transfers.size());
  }

  // Throws the transfer's error. After VERBUS_TIMED_OUT it is still in flight.
  void wait_for(uint64_t id, Timeout timeout = forever) { detail::check(verbus_remote_wait_for(get(), id, detail::ns(timeout))); }

  // Calls handler(const verbus_completion&) up to `limit` times.
  template <class Handler>
  size_t poll(size_t limit, Handler&& handler) {
    // One at a time, so that an exception leaves the rest queued.
    size_t count = 0;
    const auto one = [&](verbus_on_completion callback, void* context) { return verbus_remote_poll(get(), 1, callback, context); };
    while (count < limit && detail::dispatch<verbus_completion>([&](const verbus_completion& it) { handler(it); }, one)) count++;
    return count;
  }
};

// Says which of any number of handles are ready, at a cost that follows the ready ones.
class WaitSet : public detail::Handle<verbus_wait_set> {
 public:
  using Handle::Handle;

  template <class T>
  void add(const detail::Handle<T>& handle, uint64_t key) {
    detail::check(verbus_wait_set_add(get(), handle.get(), key));
  }

  bool remove(uint64_t key) { return detail::check(verbus_wait_set_remove(get(), key)) == 1; }

  // The keys of the ready handles, until the next wait. There are none after the timeout.
  const std::vector<uint64_t>& wait(Timeout timeout = forever) {
    const uint64_t* keys = nullptr;
    const int count = detail::check(verbus_wait_set_wait(get(), detail::ns(timeout), &keys));
    keys_.assign(keys, keys + count);
    return keys_;
  }

 private:
  std::vector<uint64_t> keys_;
};

// A message, or news of its stream. It is valid until the handler returns.
class Item {
 public:
  explicit Item(const verbus_item& item) : item_(item) {}
  verbus_item_kind kind() const { return item_.kind; }
  bool is_message() const { return kind() == VERBUS_ITEM_MESSAGE; }
  Bytes bytes() const { return {item_.data, item_.len}; }
  std::string_view topic() const { return {item_.topic, item_.topic_len}; }
  uint64_t stream() const { return item_.stream; }
  uint64_t sequence() const { return item_.sequence; }
  Position position() const { return {{item_.stream, item_.sequence}}; }
  uint64_t lost() const { return item_.lost; }

  // Where the rest went, if in memory of receive_into(). bytes() is then only the header.
  std::optional<Bytes> placed() const { return detail::placed(item_); }

  // When a message was sent, by its publisher's clock, if that has ?stamp=on.
  std::optional<Time> sent_at() const {
    if (item_.sent_at_ns == 0) return std::nullopt;
    return Time(std::chrono::nanoseconds(item_.sent_at_ns));
  }

 private:
  const verbus_item& item_;
};

// The space for one message. Destroying it sends nothing. It must not outlive its publisher.
class Loan {
 public:
  void* data() const { return publisher_ ? data_ : nullptr; }
  size_t size() const { return size_; }
  void send() { detail::check(verbus_publisher_send_loan(publisher_.release())); }

 private:
  friend class Publisher;
  Loan(verbus_publisher* publisher, void* data, size_t size) : publisher_(publisher), data_(data), size_(size) {}
  std::unique_ptr<verbus_publisher, detail::Deleter<verbus_publisher, verbus_publisher_drop_loan>> publisher_;
  void* data_;
  size_t size_;
};

// Holds a node's messages back so that they travel together. Destroying it sends them.
using Batch = std::unique_ptr<verbus_publisher, detail::Deleter<verbus_publisher, verbus_publisher_end_batch>>;

class Publisher : public detail::Waitable<verbus_publisher> {
 public:
  using Waitable::Waitable;

  // Waits for room for as long as it takes.
  void send(Bytes bytes) { detail::check(verbus_publisher_send(get(), bytes.data(), bytes.size(), VERBUS_FOREVER)); }

  [[nodiscard]] bool try_send(Bytes bytes, Timeout timeout = Timeout::zero()) {
    return detail::accepted(verbus_publisher_send(get(), bytes.data(), bytes.size(), detail::ns(timeout)));
  }

  // Sends a copy of the header, of up to 256 bytes, and then the span from where it lies.
  void send_from(Bytes header, Span span) { static_cast<void>(try_send_from(header, span, forever)); }

  [[nodiscard]] bool try_send_from(Bytes header, Span span, Timeout timeout = Timeout::zero()) {
    return detail::accepted(verbus_publisher_send_from(get(), header.data(), header.size(), span, detail::ns(timeout)));
  }

  [[nodiscard]] std::optional<Loan> try_loan(size_t size) {
    void* data = nullptr;
    if (!detail::accepted(verbus_publisher_loan(get(), size, &data))) return std::nullopt;
    return Loan(get(), data, size);
  }

  [[nodiscard]] bool try_send_gap(uint64_t count) { return detail::accepted(verbus_publisher_send_gap(get(), count)); }

  [[nodiscard]] Batch batch() {
    detail::check(verbus_publisher_begin_batch(get()));
    return Batch(get());
  }

  Position next_position() const {
    Position next{};
    detail::check(verbus_publisher_next_position(get(), &next));
    return next;
  }

  size_t wait_for_subscribers(size_t count, Timeout timeout = forever) {
    return static_cast<size_t>(detail::check(verbus_publisher_wait_for_subscribers(get(), count, detail::ns(timeout))));
  }
};

class Subscriber : public detail::Receiver<verbus_subscriber> {
 public:
  using Receiver::Receiver;

  // Calls handler(Item) up to `limit` times. An exception stops any poll, and the rest stays queued.
  template <class Handler>
  size_t poll(size_t limit, Handler&& handler) {
    return poll_while(limit, detail::always(handler));
  }

  // The same, until the handler returns false.
  template <class Handler>
  size_t poll_while(size_t limit, Handler&& handler) {
    return detail::dispatch<verbus_item>(
        [&](const verbus_item& item) -> int { return bool(handler(Item(item))); },
        [&](verbus_while_item callback, void* context) { return verbus_subscriber_poll_while(get(), limit, callback, context); });
  }

  void add(const std::string& pattern) { detail::check(verbus_subscriber_add(get(), pattern.c_str())); }
  void remove(const std::string& pattern) { detail::check(verbus_subscriber_remove(get(), pattern.c_str())); }

  bool is_done() const { return detail::check(verbus_subscriber_is_done(get())) == 1; }
  bool is_complete() const { return detail::check(verbus_subscriber_is_complete(get())) == 1; }
  bool is_caught_up() const { return detail::check(verbus_subscriber_is_caught_up(get())) == 1; }

  // Just after the items that handlers have had, even one for which a handler threw. Take it between polls.
  std::string checkpoint() const {
    const char* text = nullptr;
    detail::check(verbus_subscriber_checkpoint(get(), &text));
    return text;
  }
};

// A subscriber's archives, and where it starts. See verbus_history.
struct History {
  std::vector<std::string> archives;
  std::string start;
  std::optional<Timeout> timeout = std::nullopt;
  bool is_optional = false;
};

// Tells a publisher which of its messages are synced to disk at `copies` of the archives.
class Confirmations : public detail::Waitable<verbus_confirmations> {
 public:
  Confirmations(const std::vector<std::string>& archives, size_t copies)
      : Waitable(detail::make<verbus_confirmations>(verbus_confirmations_new, detail::c_strings(archives).data(), archives.size(), copies)) {}

  void track(Position first) { detail::check(verbus_confirmations_track(get(), first)); }
  void expect(Position at, const void* data, size_t size) { detail::check(verbus_confirmations_expect(get(), at, data, size)); }
  void untrack(uint64_t stream) { detail::check(verbus_confirmations_untrack(get(), stream)); }
  size_t poll() { return static_cast<size_t>(detail::check(verbus_confirmations_poll(get()))); }

  // The first number that is on disk, and the one after the last.
  std::pair<uint64_t, uint64_t> confirmed(uint64_t stream) const {
    std::pair<uint64_t, uint64_t> range;
    detail::check(verbus_confirmations_confirmed(get(), stream, &range.first, &range.second));
    return range;
  }

  void wait_until(Position next, Timeout timeout = forever) {
    detail::check(verbus_confirmations_wait_until(get(), next, detail::ns(timeout)));
  }
};

// The other end of a connection: a copy of a verbus_peer.
struct Peer {
  verbus_role role;
  std::string remote, local;
  uint64_t stream;
  std::string name;
  bool is_shm = false;
};

// Answers one request, at once or later. Destroying it answers with an error.
class Reply : public detail::Handle<verbus_reply> {
 public:
  explicit Reply(verbus_reply* reply = nullptr, std::optional<Bytes> placed = std::nullopt) : Handle(reply), placed_(placed) {}

  // Where the rest of the request went, if in memory of receive_into().
  std::optional<Bytes> placed() const { return placed_; }

  // The connection on which the request came.
  Remote remote() const { return Remote(detail::make<verbus_remote>(verbus_reply_remote, get())); }

  // The client that made the request.
  Peer peer() const {
    const verbus_peer* peer = verbus_reply_peer(get());
    if (!peer) detail::fail(VERBUS_MISUSE);
    return {peer->role, peer->remote, peer->local, peer->stream, peer->name, peer->is_shm != 0};
  }

  // The time to the request's deadline, or 0 once that has passed.
  Timeout time_left() const {
    int64_t left = 0;
    detail::check(verbus_reply_time_left(get(), &left));
    return Timeout(left);
  }

  void send(Bytes bytes) { finish(verbus_reply_send(get(), bytes.data(), bytes.size())); }
  void fail(const std::string& reason) { finish(verbus_reply_fail(get(), reason.c_str())); }

  // A span that is refused leaves the request unanswered.
  void send_from(Bytes header, Span span) { finish(verbus_reply_send_from(get(), header.data(), header.size(), span)); }

  // The space for the answer, until send_loan().
  [[nodiscard]] void* loan(size_t size) {
    void* data = nullptr;
    detail::check(verbus_reply_loan(get(), size, &data));
    return data;
  }

  void send_loan() { finish(verbus_reply_send_loan(get())); }

 private:
  // After a failure the handle may remain. If it does not, freeing it again is refused harmlessly.
  void finish(int result) {
    detail::check(result);
    release();
  }

  std::optional<Bytes> placed_;
};

class Server : public detail::Receiver<verbus_server> {
 public:
  using Receiver::Receiver;

  // Calls handler(Bytes, Reply) up to `limit` times.
  template <class Handler>
  size_t poll(size_t limit, Handler&& handler) {
    return poll_while(limit, detail::always(handler));
  }

  // The same, until the handler returns false.
  template <class Handler>
  size_t poll_while(size_t limit, Handler&& handler) {
    return detail::dispatch<verbus_request>(
        [&](const verbus_request& it) -> int { return bool(handler(Bytes(it.data, it.len), Reply(it.reply, detail::placed(it)))); },
        [&](verbus_while_request callback, void* context) { return verbus_server_poll_while(get(), limit, callback, context); });
  }
};

// The outcome of a request. It is valid until the handler returns.
class Outcome {
 public:
  explicit Outcome(const verbus_outcome& outcome) : outcome_(outcome) {}
  uint64_t id() const { return outcome_.id; }
  verbus_status status() const { return outcome_.status; }

  // Where the rest of the reply went, if in memory of receive_into().
  std::optional<Bytes> placed() const { return detail::placed(outcome_); }

  // Throws if the request failed.
  Bytes reply() const {
    const Bytes bytes(outcome_.data, outcome_.len);
    if (status() != VERBUS_OK) throw Error(status(), std::string(bytes.text()));
    return bytes;
  }

 private:
  const verbus_outcome& outcome_;
};

// The space for one request. Destroying it sends nothing. It must not outlive its client.
class RequestLoan {
 public:
  void* data() const { return client_ ? data_ : nullptr; }
  size_t size() const { return size_; }

  // Returns the request's id.
  uint64_t send() { return detail::id_of(verbus_client_send_loan, client_.release()); }

 private:
  friend class Client;
  RequestLoan(verbus_client* client, void* data, size_t size) : client_(client), data_(data), size_(size) {}
  std::unique_ptr<verbus_client, detail::Deleter<verbus_client, verbus_client_drop_loan>> client_;
  void* data_;
  size_t size_;
};

class Client : public detail::Receiver<verbus_client> {
 public:
  using Receiver::Receiver;

  std::string call(Bytes bytes, Timeout timeout) {
    std::string reply;
    detail::dispatch<verbus_outcome>(
        [&](const verbus_outcome& outcome) { reply = Outcome(outcome).reply().text(); },
        [&](verbus_on_outcome callback, void* context) {
          return verbus_client_call(get(), bytes.data(), bytes.size(), detail::ns(timeout), callback, context);
        });
    return reply;
  }

  // Returns the request's id.
  [[nodiscard]] std::optional<uint64_t> try_request(Bytes bytes, Timeout timeout) {
    uint64_t id = 0;
    const int result = verbus_client_request(get(), bytes.data(), bytes.size(), detail::ns(timeout), &id);
    return detail::accepted(result) ? std::optional(id) : std::nullopt;
  }

  [[nodiscard]] std::optional<uint64_t> try_request_from(Bytes header, Span span, Timeout timeout) {
    uint64_t id = 0;
    const int result = verbus_client_request_from(get(), header.data(), header.size(), span, detail::ns(timeout), &id);
    return detail::accepted(result) ? std::optional(id) : std::nullopt;
  }

  [[nodiscard]] std::optional<RequestLoan> try_loan(size_t size, Timeout timeout) {
    void* data = nullptr;
    if (!detail::accepted(verbus_client_loan(get(), size, detail::ns(timeout), &data))) return std::nullopt;
    return RequestLoan(get(), data, size);
  }

  // The connection that the next request would take. Call wait_for_server() first.
  Remote remote() const { return Remote(detail::make<verbus_remote>(verbus_client_remote, get())); }

  // Calls handler(Outcome) up to `limit` times.
  template <class Handler>
  size_t poll(size_t limit, Handler&& handler) {
    return poll_while(limit, detail::always(handler));
  }

  // The same, until the handler returns false.
  template <class Handler>
  size_t poll_while(size_t limit, Handler&& handler) {
    return detail::dispatch<verbus_outcome>(
        [&](const verbus_outcome& outcome) -> int { return bool(handler(Outcome(outcome))); },
        [&](verbus_while_outcome callback, void* context) { return verbus_client_poll_while(get(), limit, callback, context); });
  }

  bool cancel(uint64_t id) { return detail::check(verbus_client_cancel(get(), id)) == 1; }
  void set_key(std::optional<uint64_t> key) { detail::check(verbus_client_set_key(get(), key ? &*key : nullptr)); }

  size_t wait_for_server(Timeout timeout = forever) {
    return static_cast<size_t>(detail::check(verbus_client_wait_for_server(get(), detail::ns(timeout))));
  }
};

// The settings that an address cannot hold.
struct NodeOptions {
  // Shown, unencrypted, to the accept hook of whoever the node dials.
  std::string private_data;

  // Gets each peer that dials the node, with its private data, and returns std::nullopt to accept it or the reason for
  // a refusal. An exception refuses too. It may run on any thread, must be quick, and must not call verbus.
  std::function<std::optional<std::string>(const verbus_peer&, Bytes)> accept;
};

namespace detail {

// An accept hook as C takes it, which then owns the context.
struct AcceptHook {
  verbus_on_accept accept;
  verbus_on_release release;
  void* context;
};

inline AcceptHook accept_hook(const NodeOptions& options) {
  using Hook = decltype(options.accept);
  const verbus_on_accept ask = [](void* hook, const verbus_peer* peer, const void* data, size_t size) noexcept -> const char* {
    // It has no destructor, since a hook can run while its thread ends.
    static thread_local char reason[1024];
    try {
      const auto refusal = (*static_cast<Hook*>(hook))(*peer, Bytes(data, size));
      if (!refusal) return nullptr;
      reason[refusal->copy(reason, sizeof reason - 1)] = 0;
      return reason;
    } catch (...) {
      return "the accept hook failed";
    }
  };
  const verbus_on_release release = [](void* hook) noexcept { delete static_cast<Hook*>(hook); };
  Hook* hook = options.accept ? new Hook(options.accept) : nullptr;
  return {hook ? ask : nullptr, release, hook};
}

inline verbus_node* make_node(const std::string& address, const NodeOptions& options) {
  const AcceptHook hook = accept_hook(options);
  return make<verbus_node>(verbus_node_new_with, address.c_str(), options.private_data.data(), options.private_data.size(),
                           hook.accept, hook.release, hook.context);
}

inline std::string address(const char* text) {
  if (!text) fail(VERBUS_MISUSE);
  return text;
}

}  // namespace detail

// Only close() ends its stream. Destroying it and its publishers interrupts that.
class Node : public detail::Waitable<verbus_node> {
 public:
  explicit Node(const std::string& address) : Waitable(detail::make<verbus_node>(verbus_node_new, address.c_str())) {}
  Node(const std::string& address, const NodeOptions& options) : Waitable(detail::make_node(address, options)) {}

  Publisher publisher(const std::string& topic) {
    return Publisher(detail::make<verbus_publisher>(verbus_publisher_new, get(), topic.c_str()));
  }

  Subscriber subscriber(const std::string& pattern) { return subscriber_of({pattern}); }

  Subscriber subscriber_of(const std::vector<std::string>& patterns) {
    const auto texts = detail::c_strings(patterns);
    return Subscriber(detail::make<verbus_subscriber>(verbus_subscriber_new, get(), texts.data(), texts.size()));
  }

  Subscriber subscriber_with(const std::vector<std::string>& patterns, const History& history) {
    const auto texts = detail::c_strings(patterns), archives = detail::c_strings(history.archives);
    const verbus_history given{archives.data(), archives.size(), history.start.c_str(), detail::ns(history.timeout), history.is_optional};
    return Subscriber(detail::make<verbus_subscriber>(verbus_subscriber_new_with, get(), texts.data(), texts.size(), &given, sizeof given));
  }

  Server server(const std::string& service) {
    return Server(detail::make<verbus_server>(verbus_server_new, get(), service.c_str()));
  }

  Client client(const std::string& service) {
    return Client(detail::make<verbus_client>(verbus_client_new, get(), service.c_str()));
  }

  // Calls handler(const verbus_event&) for each event since the last call.
  template <class Handler>
  size_t poll_events(Handler&& handler) {
    return poll_events_while(detail::always(handler));
  }

  // The same, until the handler returns false.
  template <class Handler>
  size_t poll_events_while(Handler&& handler) {
    return detail::dispatch<verbus_event>(
        [&](const verbus_event& event) -> int { return bool(handler(event)); },
        [&](verbus_while_event callback, void* context) { return verbus_node_poll_events_while(get(), callback, context); });
  }

  // Calls handler(const verbus_stats&) for each endpoint, and after each for its peers.
  template <class Handler>
  size_t stats(Handler&& handler) const {
    return detail::dispatch<verbus_stats>(
        [&](const verbus_stats& stats) { handler(stats); },
        [&](verbus_on_stats callback, void* context) { return verbus_node_stats(get(), callback, context); });
  }

  std::string address() const { return detail::address(verbus_node_address(get())); }

  // What a peer on another host dials.
  std::string advertised_address() const {
    const char* text = nullptr;
    detail::check(verbus_node_advertised_address(get(), &text));
    return text;
  }

  WaitSet wait_set() const { return WaitSet(detail::make<verbus_wait_set>(verbus_wait_set_new, get())); }

  void set_first(uint64_t number) { detail::check(verbus_node_set_first(get(), number)); }
  void flush(Timeout timeout = forever) { detail::check(verbus_node_flush(get(), detail::ns(timeout))); }
  void close() { detail::check(verbus_node_close(get())); }
  void abort() { detail::check(verbus_node_abort(get())); }

  int fd() { return detail::check(verbus_node_fd(get())); }

  template <class... Handles>
  [[nodiscard]] bool arm(const Handles&... handles) {
    void* const all[] = {handles.get()...};
    return detail::check(verbus_node_arm(get(), all, sizeof...(handles))) == 1;
  }
};

// An archive's settings. See verbus_archive_options.
struct ArchiveOptions {
  std::string serve;
  std::vector<std::string> peers;
  uint64_t keep_bytes = 0;
  Timeout keep_for = Timeout::zero();
  std::string compression = "none";
  uint64_t segment_bytes = 0;
  bool until_end = false;
  NodeOptions nodes;
};

// Stores every stream on an address in a folder, on threads of its own. Destroying it stops it, as close() does.
class Archive : public detail::Handle<verbus_archive> {
 public:
  struct Totals {
    uint64_t messages, bytes, lost;
  };

  Archive(const std::string& address, const std::string& folder, const ArchiveOptions& options = {})
      : Handle(start(address, folder, options)) {}

  std::string address() const { return detail::address(verbus_archive_address(get())); }
  std::string served_address() const { return detail::address(verbus_archive_served_address(get())); }

  // Returns true once `until_end` is met and all is on disk. Throws if the archive has failed.
  bool wait(Timeout timeout = forever) const { return detail::check(verbus_archive_wait(get(), detail::ns(timeout))) == 1; }

  Totals totals() const {
    Totals totals{};
    detail::check(verbus_archive_totals(get(), &totals.messages, &totals.bytes, &totals.lost));
    return totals;
  }

  void close() { detail::check(verbus_archive_close(get())); }

 private:
  static verbus_archive* start(const std::string& address, const std::string& folder, const ArchiveOptions& options) {
    const auto peers = detail::c_strings(options.peers);
    const auto hook = detail::accept_hook(options.nodes);
    verbus_archive_options given{};
    given.serve = options.serve.empty() ? nullptr : options.serve.c_str();
    given.peers = peers.data(), given.peer_count = peers.size();
    given.keep_bytes = options.keep_bytes, given.keep_ns = detail::ns(options.keep_for);
    given.compression = options.compression.c_str();
    given.segment_bytes = options.segment_bytes;
    given.until_end = options.until_end;
    given.private_data = options.nodes.private_data.data(), given.private_data_len = options.nodes.private_data.size();
    given.accept = hook.accept, given.release = hook.release, given.context = hook.context;
    return detail::make<verbus_archive>(verbus_archive_new, address.c_str(), folder.c_str(), &given, sizeof given);
  }
};

// Calls handler(const verbus_process_stats&) for each process that `verbus stats` would show.
template <class Handler>
size_t host_stats(Timeout timeout, Handler&& handler) {
  return detail::dispatch<verbus_process_stats>(
      [&](const verbus_process_stats& process) { handler(process); },
      [&](verbus_on_process_stats callback, void* context) { return verbus_host_stats(detail::ns(timeout), callback, context); });
}

// The stream that every publisher with ?mirror=SESSION sends.
inline uint64_t mirror_stream(const std::string& session) {
  uint64_t stream = 0;
  detail::check(verbus_mirror_stream(session.c_str(), &stream));
  return stream;
}

// The version of the library that is running. VERBUS_VERSION is the header's.
inline std::string_view version() { return verbus_version(); }

}  // namespace verbus

#endif  // VERBUS_HPP
