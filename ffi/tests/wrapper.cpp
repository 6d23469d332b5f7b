// The C++ wrapper, and through it what the C library does when it is used well.

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <thread>
#include <verbus.hpp>

using namespace std::chrono_literals;
using Story = std::vector<std::string>;

#define CHECK(condition) ((condition) ? void() : (std::cerr << "line " << __LINE__ << ": " #condition "\n", std::abort()))

static std::string place;
static constexpr auto timeout = 30s;

template <class Work>
static verbus_status status_of(Work work) {
  try {
    work();
  } catch (const verbus::Error& error) {
    CHECK(*error.what());
    return error.status();
  }
  return VERBUS_OK;
}

static std::string told(verbus::Item item) {
  if (item.is_message()) return std::string(item.topic()) + " " + std::string(item.bytes().text());
  if (item.kind() == VERBUS_ITEM_GAP) return std::to_string(item.lost()) + " lost from " + std::to_string(item.sequence());
  if (item.kind() == VERBUS_ITEM_CHANGED) return "changed from " + std::to_string(item.position().sequence);
  if (item.kind() == VERBUS_ITEM_CAUGHT_UP) return "caught up";
  return item.kind() == VERBUS_ITEM_END ? "end" : "interrupted";
}

static Story read(verbus::Subscriber& feed, size_t count) {
  Story story;
  while (story.size() < count) {
    CHECK(feed.wait(timeout));
    feed.poll(count - story.size(), [&](verbus::Item item) { story.push_back(told(item)); });
  }
  return story;
}

struct Pair {
  explicit Pair(const std::string& options = "") : node(place + "?" + options) { source.wait_for_subscribers(1, timeout); }
  verbus::Node node;
  verbus::Publisher source = node.publisher("a.b");
  verbus::Subscriber feed = node.subscriber_of({"a.*", "c"});
};

static void sends_loans_gaps_and_the_end_come_in_order() {
  Pair pair;
  {
    auto batch = pair.source.batch();
    pair.source.send("one");
    CHECK(pair.source.try_loan(9));
    auto loan = pair.source.try_loan(3).value();
    std::string("two").copy(static_cast<char*>(loan.data()), loan.size());
    loan.send();
    CHECK(!loan.data() && status_of([&] { loan.send(); }) == VERBUS_MISUSE);
  }
  CHECK(pair.source.try_send_gap(5) && pair.source.try_send(""));
  pair.node.flush(timeout);
  pair.node.close();
  CHECK(read(pair.feed, 5) == Story({"a.b one", "a.b two", "5 lost from 2", "a.b ", "end"}));
  CHECK(status_of([&] { pair.source.send("late"); }) == VERBUS_CLOSED);
  size_t arrivals = 0;
  pair.node.poll_events([&](const verbus_event& event) { arrivals += event.kind == VERBUS_EVENT_PEER_UP && *event.peer; });
  CHECK(arrivals == 2);
}

static void back_pressure_is_no_exception_and_loses_nothing() {
  Pair pair("ring=64KiB");
  struct Block { uint64_t number, rest[999]; } block{};
  while (pair.source.try_send(verbus::Bytes::of(block), 50ms)) block.number++;
  CHECK(!pair.source.try_send(verbus::Bytes::of(block), -1s) && !pair.source.try_loan(sizeof block));
  for (uint64_t next = 0; next < block.number && pair.feed.wait(timeout);) {
    pair.feed.poll(9, [&](verbus::Item item) {
      CHECK(item.bytes().as<Block>().number == next++);
      CHECK(status_of([&] { item.bytes().as<int>(); }) == VERBUS_INVALID);
    });
  }
  CHECK(pair.source.try_send("room", timeout));
}

static void an_exception_stops_a_poll_and_interrupts_a_stream() {
  std::optional<verbus::Subscriber> feed;
  try {
    Pair pair;
    if (auto batch = pair.source.batch()) for (auto text : {"1", "2", "3"}) pair.source.send(text);
    Story story;
    while (story.size() < 3 && pair.feed.wait(timeout)) {
      const size_t before = story.size();
      const auto thrown = status_of([&] {
        pair.feed.poll(9, [&](verbus::Item item) { story.push_back(told(item)), throw verbus::Error(VERBUS_IO, "mine"); });
      });
      CHECK(story.size() == before + (thrown == VERBUS_IO));
    }
    CHECK(story == Story({"a.b 1", "a.b 2", "a.b 3"}));
    feed = std::move(pair.feed);
    throw 0;
  } catch (int) {
    CHECK(read(*feed, 1) == Story({"interrupted"}));
  }
}

static void a_handler_stops_a_poll_and_the_rest_stays_queued() {
  Pair pair;
  if (auto batch = pair.source.batch()) for (auto text : {"1", "halt", "3"}) pair.source.send(text);
  Story story;
  const auto goes_on = [&](verbus::Item item) { return story.push_back(told(item)), story.back() != "a.b halt"; };
  for (size_t count = 0; count < 2; count += pair.feed.poll_while(9, goes_on)) CHECK(pair.feed.wait(timeout));
  CHECK(story == Story({"a.b 1", "a.b halt"}) && read(pair.feed, 1) == Story({"a.b 3"}));
  // Each end has seen the other come.
  CHECK(status_of([&] { pair.node.poll_events([](auto&) { throw verbus::Error(VERBUS_IO, "mine"); }); }) == VERBUS_IO);
  CHECK(pair.node.poll_events_while([](auto&) { return false; }) == 1 && pair.node.poll_events([](auto&) {}) == 0);
}

static void patterns_change_from_a_known_position() {
  Pair pair;
  auto news = pair.node.publisher("news");
  pair.source.send("before");
  CHECK(read(pair.feed, 1) == Story({"a.b before"}));
  pair.feed.add("news");
  pair.feed.remove("a.*");
  CHECK(read(pair.feed, 1) == Story({"changed from 1"}));
  pair.source.send("removed");
  news.send("added");
  CHECK(read(pair.feed, 1) == Story({"news added"}) && status_of([&] { pair.feed.remove("a.*"); }) == VERBUS_INVALID);
}

static void only_a_stamped_message_has_its_send_time() {
  for (const bool stamps : {true, false}) {
    Pair pair(stamps ? "stamp=on" : "");
    const auto before = std::chrono::system_clock::now();
    pair.source.send("one");
    const auto check = [&](verbus::Item item) {
      CHECK(told(item) == "a.b one" && item.sent_at().has_value() == stamps);
      CHECK(!stamps || (before <= item.sent_at() && item.sent_at() <= std::chrono::system_clock::now()));
    };
    while (pair.feed.poll(1, check) == 0) CHECK(pair.feed.wait(timeout));
  }
}

static void a_lost_mirror_is_an_event_and_one_that_differs_an_error() {
  verbus::Node node(place + "?listen=subscriber");
  auto feed = node.subscriber("a");
  const auto mirror = [&](uint64_t first) {
    verbus::Node own(node.address() + "?listen=subscriber&mirror=day&grace=0");
    own.set_first(first);
    auto source = own.publisher("a");
    source.wait_for_subscribers(1, timeout);
    return source;
  };
  const auto await_event = [&](verbus_event_kind kind, uint64_t count) {
    for (int tries = 0, found = 0; !found; tries++) {
      feed.wait(1ms);
      CHECK(feed.poll(9, [](verbus::Item) {}) == 0 && tries < 30000);
      node.poll_events([&](const verbus_event& event) {
        found |= event.kind == kind && event.stream == verbus::mirror_stream("day") && event.count == count;
      });
    }
  };
  auto early = mirror(0), late = mirror(1);
  early.send("0");
  CHECK(read(feed, 1) == Story({"a 0"}));
  early = verbus::Publisher();
  await_event(VERBUS_EVENT_MIRROR_LOST, 1);
  auto wrong = mirror(1);
  late.send("1");
  CHECK(read(feed, 1) == Story({"a 1"}) && feed.is_complete());
  wrong.send("one");
  await_event(VERBUS_EVENT_MIRROR_CONFLICT, 0);
  CHECK(!feed.is_complete());
}

static void positions_agree_and_only_a_close_completes_a_stream() {
  for (const bool closes : {true, false}) {
    std::optional<Pair> pair(std::in_place);
    auto feed = std::move(pair->feed);
    CHECK(pair->source.try_send_gap(2));
    const auto next = pair->source.next_position();
    pair->source.send("one");
    CHECK(next.sequence == 2 && next != pair->source.next_position() && !feed.is_done());
    if (closes) pair->node.close();
    pair.reset();
    Story story;
    while (!feed.is_done()) {
      CHECK(feed.wait(timeout));
      feed.poll(9, [&](verbus::Item item) { story.push_back(item.is_message() ? item.position().text() : told(item)); });
    }
    CHECK(story == Story({"2 lost from 0", next.text(), closes ? "end" : "interrupted"}) && feed.is_complete() == closes);
  }
  CHECK((verbus::Position{{0xc0ffee, 17}}.text() == "0000000000c0ffee:17"));
}

static void requests_end_once_and_a_descriptor_wakes_the_server() {
  verbus::Node node(place);
  auto server = node.server("desk");
  std::thread caller([address = node.address()] {
    auto client = verbus::Node(address).client("desk");
    CHECK(client.wait_for_server(timeout) == 1);
    client.set_key(7);
    const auto kept = client.try_request("keep", timeout), cancelled = client.try_request("echo", timeout);
    CHECK(client.cancel(*cancelled) && client.call("echo", timeout) == "echo");
    CHECK(status_of([&] { client.call("fail", timeout); }) == VERBUS_FAILED);
    CHECK(status_of([&] { client.call("drop", timeout); }) == VERBUS_FAILED);
    // A server that is slow to read it says that it has expired.
    while (status_of([&] { client.call("late", 20ms); }) != VERBUS_OUTCOME_UNKNOWN) continue;
    CHECK(client.try_request("keep", timeout));
    const auto is_kept = [&](verbus::Outcome end) { CHECK(end.id() == kept && end.reply().text() == "later"); };
    while (client.poll(1, is_kept) == 0) CHECK(verbus::wait_any(timeout, client));
    CHECK(status_of([&] { verbus::Node(address).client("none").call("", timeout); }) == VERBUS_NEVER_SENT);
  });
  std::vector<verbus::Reply> kept, late;
  while (kept.size() < 2) {
    pollfd doorbell{node.fd(), POLLIN, 0};
    if (node.arm(server)) CHECK(poll(&doorbell, 1, 30000) == 1);
    server.poll(9, [&](verbus::Bytes request, verbus::Reply reply) {
      if (request.text() == "echo") reply.send(request);
      if (request.text() == "fail") reply.fail("no");
      if (request.text() == "late") late.push_back(std::move(reply));
      if (request.text() == "keep") kept.push_back(std::move(reply));
    });
  }
  kept[0].send("later");
  caller.join();
}

static void a_server_knows_its_caller_and_both_ends_can_stop() {
  verbus::Node gateway(place);
  auto server = gateway.server("orders");
  auto client = verbus::Node(gateway.address() + "?name=algo-7").client("orders");
  client.wait_for_server(timeout);
  const auto stale = client.try_request("stale", 200ms).value();
  for (auto order : {"throw", "stop", "rest"}) CHECK(client.try_request(order, timeout));
  std::this_thread::sleep_for(250ms);
  client.cancel(stale);

  Story story;
  const auto note = [&](std::string_view text) {
    story.emplace_back(text);
    if (text == "throw") throw verbus::Error(VERBUS_IO, "mine");
    return text != "stop";
  };
  const auto expect_stops = [&](auto& handle, auto handler) {
    story.clear();
    CHECK(status_of([&] { while (handle.wait(timeout)) handle.poll(9, handler); }) == VERBUS_IO && story.size() == 1);
    while (handle.poll_while(9, handler) == 0) CHECK(handle.wait(timeout));
    CHECK(story.size() == 2);
    while (handle.poll(9, handler) == 0) CHECK(handle.wait(timeout));
    CHECK(story == Story({"throw", "stop", "rest"}));
  };
  expect_stops(server, [&](verbus::Bytes order, verbus::Reply reply) {
    CHECK(reply.peer().name == "algo-7" && reply.peer().role == VERBUS_ROLE_CLIENT && !reply.peer().remote.empty());
    CHECK(reply.time_left() > 0s && reply.time_left() < timeout - 200ms);
    reply.send(order);
    CHECK(status_of([&] { reply.peer(); }) == VERBUS_MISUSE);
    return note(order.text());
  });
  expect_stops(client, [&](verbus::Outcome outcome) { return note(outcome.reply().text()); });
  size_t rows = 0;
  const auto only_one = [&](const verbus_stats& row) { CHECK(row.expired == 1 && rows++ == 0), note("throw"); };
  CHECK(status_of([&] { gateway.stats(only_one); }) == VERBUS_IO);
}

static void a_hook_sees_private_data_and_is_released_with_its_node() {
  auto token = std::make_shared<int>();
  const std::weak_ptr<int> held = token;
  {
    verbus::NodeOptions picky;
    picky.accept = [token = std::move(token)](const verbus_peer& peer, verbus::Bytes desk) -> std::optional<std::string> {
      CHECK(peer.role == VERBUS_ROLE_CLIENT && std::string(peer.name) == "trader" && *peer.remote && *peer.local);
      if (desk.text() == "throw") throw std::runtime_error("secret");
      if (desk.text() == std::string("eq\0", 3)) return std::nullopt;
      return "not " + std::string(desk.text());
    };
    verbus::Node gateway(place, picky);
    picky = {};
    auto server = gateway.server("orders");
    const auto answer = [&](const std::string& desk) -> std::string {
      try {
        verbus::Node(gateway.address() + "?name=trader", {desk, nullptr}).client("orders").wait_for_server(timeout);
        return "accepted";
      } catch (const verbus::Error& error) {
        CHECK(error.status() == VERBUS_REFUSED);
        return std::string(error.what()).substr(std::string(error.what()).rfind(": ") + 2);
      }
    };
    CHECK(answer("fx") == "not fx" && answer("throw") == "the accept hook failed" && answer({"eq\0", 3}) == "accepted");
    CHECK(!held.expired());
  }
  for (int tries = 0; !held.expired(); tries++) CHECK(tries < 30000), std::this_thread::sleep_for(1ms);
}

static void counters_and_events_have_the_names_of_nodes() {
  Pair pair("name=feed-a");
  pair.source.send("12345");
  read(pair.feed, 1);
  const auto told_of = [](const verbus_stats& row) {
    const auto bytes = std::to_string(row.bytes_sent) + " " + std::to_string(row.bytes_received);
    return std::string(row.node) + (row.role == VERBUS_ROLE_PUBLISHER ? " sends " : " takes ") + (row.peer ? row.peer->name : bytes);
  };
  Story own, seen, names;
  CHECK(pair.node.stats([&](const verbus_stats& row) { own.push_back(told_of(row)), CHECK(row.lane == -1); }) == 4);
  CHECK(own == Story({"feed-a sends 5 0", "feed-a sends feed-a", "feed-a takes 0 5", "feed-a takes feed-a"}));
  verbus::host_stats(timeout, [&](const verbus_process_stats& process) {
    CHECK(process.pid == static_cast<uint32_t>(getpid()) && process.is_responding && !*process.problem);
    for (size_t row = 0; row < process.count; row++) seen.push_back(told_of(*process.stats[row]));
  });
  pair.node.poll_events([&](const verbus_event& event) { names.push_back(event.peer_name); });
  CHECK(seen == own && names == Story({"feed-a", "feed-a"}) && verbus::version() == VERBUS_VERSION);
}

static void what_an_archive_confirms_is_replayed_and_resumed() {
  verbus::Node node(place);
  auto source = node.publisher("a.b");
  verbus::ArchiveOptions options;
  options.serve = "tcp://127.0.0.1:0", options.compression = "zstd", options.keep_for = 1h, options.until_end = true;
  verbus::Archive archive(node.address(), "archive", options);
  CHECK(archive.address() == node.address() && !archive.wait(0s));
  CHECK(status_of([&] { verbus::Archive(node.address(), "archive"); }) == VERBUS_IN_USE);
  source.wait_for_subscribers(1, timeout);

  verbus::Confirmations confirmations({archive.served_address()}, 1);
  const auto first = source.next_position();
  const auto has = [&](uint64_t from, uint64_t next) { return confirmations.confirmed(first.stream) == std::pair(from, next); };
  confirmations.track(first);
  source.send("one"), source.send("two");
  while (!has(0, 2)) CHECK(confirmations.wait(timeout)), confirmations.poll();
  CHECK(source.try_send_gap(2));
  source.send("five");
  CHECK(status_of([&] { confirmations.wait_until(source.next_position(), timeout); }) == VERBUS_LOST);
  confirmations.wait_until(source.next_position(), timeout);
  CHECK(has(4, 5));
  confirmations.untrack(first.stream);
  CHECK(status_of([&] { confirmations.confirmed(first.stream); }) == VERBUS_INVALID);

  const auto from = [&](const std::string& start) {
    return verbus::Node(node.address()).subscriber_with({"a.*"}, {{archive.served_address()}, start, verbus::forever});
  };
  std::string start = first.text();
  for (const char* expected : {"a.b one", "a.b two", "2 lost from 2"}) {
    auto feed = from(start);
    CHECK(read(feed, 1) == Story({expected}) && !feed.is_caught_up());
    start = feed.checkpoint();
  }
  auto feed = from(start);
  CHECK(read(feed, 2) == Story({"a.b five", "caught up"}));
  source.send("six");
  CHECK(read(feed, 1) == Story({"a.b six"}));
  node.close();
  CHECK(read(feed, 1) == Story({"end"}) && archive.wait(timeout));
  CHECK(archive.totals().messages == 4 && archive.totals().bytes == 13 && archive.totals().lost == 2);
  archive.close();
  CHECK(status_of([&] { archive.wait(); }) == VERBUS_CLOSED);
}

static std::vector<int> counting(size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 1);
  return numbers;
}

static void a_message_goes_from_one_region_into_another() {
  Pair pair;
  const std::vector<int> ours = counting(100'000);
  std::vector<int> theirs(ours.size() + 1);
  verbus::Region from(ours), into(theirs);
  pair.feed.receive_into(into.span(sizeof(int), from.size()), 4);
  pair.source.send_from("head", from);
  while (!into.is_free()) {
    CHECK(pair.feed.wait(timeout));
    pair.feed.poll(1, [&](verbus::Item item) {
      CHECK(item.bytes().text() == "head" && item.placed()->data() == &theirs[1] && item.placed()->size() == from.size());
    });
  }
  CHECK(theirs[0] == 0 && std::equal(ours.begin(), ours.end(), &theirs[1]) && from.wait(timeout));

  // The region is gone before its message has been read.
  pair.source.send_from("", verbus::Region(std::vector<char>(50'000, 'x')));
  CHECK(read(pair.feed, 1) == Story({"a.b " + std::string(50'000, 'x')}));
}

// A server and its client, which one thread polls in turn.
struct Service {
  verbus::Node node{place};
  verbus::Server server = node.server("work");
  verbus::Client client = verbus::Node(node.advertised_address()).client("work");

  template <class Serve, class Hear>
  void exchange(Serve serve, Hear hear) {
    while (!client.poll(1, hear)) CHECK(server.poll(1, serve) || verbus::wait_any(timeout, server, client));
  }
};

static void requests_and_replies_take_loans_and_regions() {
  Service it;
  auto loan = it.client.try_loan(3, timeout).value();
  std::memcpy(loan.data(), "ask", 3);
  CHECK(status_of([&] { it.client.cancel(0); }) == VERBUS_IN_USE);
  const uint64_t id = loan.send();
  it.exchange(
      [](verbus::Bytes request, verbus::Reply reply) {
        CHECK(request.text() == "ask" && !reply.placed());
        std::memcpy(reply.loan(6), "answer", 6);
        CHECK(status_of([&] { reply.send(""); }) == VERBUS_IN_USE);
        reply.send_loan();
      },
      [&](verbus::Outcome outcome) { CHECK(outcome.id() == id && outcome.reply().text() == "answer"); });

  verbus::Region sent(counting(100'000)), served(std::vector<int>(100'000)), back(std::vector<int>(100'000));
  it.server.receive_into(served, 2), it.client.receive_into(back, 4);
  CHECK(it.client.try_request_from("to", sent, timeout));
  it.exchange(
      [&](verbus::Bytes header, verbus::Reply reply) {
        CHECK(header.text() == "to" && reply.placed()->data() == served.data());
        reply.send_from("from", served);
      },
      [&](verbus::Outcome outcome) { CHECK(outcome.reply().text() == "from" && outcome.placed()->size() == sent.size()); });
  CHECK(std::memcmp(sent.data(), back.data(), sent.size()) == 0);
}

static void a_token_lets_the_peer_get_and_put_until_it_is_revoked() {
  Service it;
  verbus::Region exposed(counting(1000)), own(std::vector<int>(1000));
  std::optional<verbus::Exposure> exposure;
  verbus::Token token{};
  CHECK(it.client.try_request("", timeout));
  it.exchange(
      [&](verbus::Bytes, verbus::Reply reply) {
        exposure = reply.remote().expose(exposed, verbus::Access::read_write);
        reply.send(verbus::Bytes::of(exposure->token()));
      },
      [&](verbus::Outcome outcome) { token = verbus::Token::from(outcome.reply()); });

  auto remote = it.client.remote();
  remote.wait_for(remote.get(token, 0, own), timeout);
  CHECK(token.size() == 4000 && own.data<int>()[999] == 1000);
  const uint64_t id = remote.batch({verbus::put(token, 0, own.span(3996, 4)), verbus::put(token, 3996, own.span(0, 4))});
  while (!remote.poll(8, [&](const verbus_completion& end) { CHECK(end.id == id && end.status == VERBUS_OK); })) CHECK(remote.wait(timeout));
  CHECK(status_of([&] { remote.put(token, 1, own); }) == VERBUS_INVALID);

  exposure->revoke();
  CHECK(exposed.wait(timeout) && exposed.data<int>()[0] == 1000 && exposed.data<int>()[999] == 1);
  CHECK(status_of([&] { remote.wait_for(remote.get(token, 0, own), timeout); }) == VERBUS_REFUSED);
}

static void a_wait_set_names_the_ready_handles() {
  verbus::Node node(place);
  auto set = node.wait_set();
  std::vector<verbus::Server> servers;
  for (uint64_t key = 0; key < 100; key++) set.add(servers.emplace_back(node.server("s" + std::to_string(key))), key);
  CHECK(status_of([&] { set.add(node, 7); }) == VERBUS_IN_USE);
  auto client = node.client("s77");
  client.wait_for_server(timeout);
  CHECK(client.try_request("", timeout));
  for (size_t served = 0; !served;) {
    const auto& keys = set.wait(timeout);
    CHECK(keys == std::vector<uint64_t>{77});
    served = servers[77].poll(1, [](verbus::Bytes, verbus::Reply) {});
  }
  CHECK(set.remove(77) && !set.remove(77) && set.wait(0s).empty());
}

// Destroyed after the main thread's locals.
static std::optional<Pair> lasting;

int main(int count, char** arguments) {
  place = arguments[count - 1];
  sends_loans_gaps_and_the_end_come_in_order();
  back_pressure_is_no_exception_and_loses_nothing();
  an_exception_stops_a_poll_and_interrupts_a_stream();
  a_handler_stops_a_poll_and_the_rest_stays_queued();
  patterns_change_from_a_known_position();
  only_a_stamped_message_has_its_send_time();
  a_lost_mirror_is_an_event_and_one_that_differs_an_error();
  positions_agree_and_only_a_close_completes_a_stream();
  requests_end_once_and_a_descriptor_wakes_the_server();
  a_server_knows_its_caller_and_both_ends_can_stop();
  a_hook_sees_private_data_and_is_released_with_its_node();
  counters_and_events_have_the_names_of_nodes();
  what_an_archive_confirms_is_replayed_and_resumed();
  a_message_goes_from_one_region_into_another();
  requests_and_replies_take_loans_and_regions();
  a_token_lets_the_peer_get_and_put_until_it_is_revoked();
  a_wait_set_names_the_ready_handles();
  lasting.emplace().source.send("last");
  std::cout << "passed\n";
}
