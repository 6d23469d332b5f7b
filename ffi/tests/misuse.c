// Every way to misuse a handle or a pointer gets a code and a message, and spoils nothing.

#include <pthread.h>

#include "expect.h"

static verbus_node *node;
static verbus_publisher *publisher;
static verbus_subscriber *subscriber;
static verbus_client *client;
static verbus_server *server;

static void on_event(void *context, const verbus_event *event) { (void)context, (void)event; }
static void on_stats(void *context, const verbus_stats *stats) { (void)context, (void)stats; }
static void on_release(void *context) { ++*(int *)context; }
static void on_outcome(void *context, const verbus_outcome *outcome) { *(int *)context = outcome->status; }
static void on_request(void *context, const verbus_request *request) { *(verbus_reply **)context = request->reply; }

static void on_item(void *context, const verbus_item *item) {
  MISUSE(verbus_free(subscriber), "own callback");
  MISUSE(verbus_subscriber_poll(subscriber, 1, on_item, NULL), "own callback");
  GIVES(verbus_publisher_wait_for_subscribers(publisher, 0, 0), 1, "");
  memcpy(context, item->data, item->len);
}

static void refused_everywhere(void *bad, const char *words) {
  const char *all = ">";
  void *made = &made;
  const verbus_span span = {bad, 0, 0};
  verbus_token token = {{0}};
  MISUSE(verbus_node_address(bad) ? 0 : VERBUS_MISUSE, words);
  MISUSE(verbus_node_flush(bad, 0), words);
  MISUSE(verbus_node_close(bad), words);
  MISUSE(verbus_node_abort(bad), words);
  MISUSE(verbus_node_fd(bad), words);
  MISUSE(verbus_node_arm(bad, &bad, 1), words);
  MISUSE(verbus_node_poll_events(bad, on_event, NULL), words);
  MISUSE(verbus_node_poll_events_while(bad, NULL, NULL), words);
  MISUSE(verbus_node_set_first(bad, 1), words);
  MISUSE(verbus_node_stats(bad, on_stats, NULL), words);
  MISUSE(verbus_subscriber_checkpoint(bad, &all), words);
  MISUSE(verbus_subscriber_is_caught_up(bad), words);
  MISUSE(verbus_archive_served_address(bad) ? 0 : VERBUS_MISUSE, words);
  MISUSE(verbus_archive_wait(bad, 0), words);
  MISUSE(verbus_archive_totals(bad, NULL, NULL, NULL), words);
  MISUSE(verbus_archive_close(bad), words);
  MISUSE(verbus_confirmations_poll(bad), words);
  MISUSE(verbus_confirmations_untrack(bad, 1), words);
  MISUSE(verbus_publisher_new(bad, "a", (verbus_publisher **)&made), words);
  OK(made != NULL);
  MISUSE(verbus_subscriber_new(bad, &all, 1, (verbus_subscriber **)&made), words);
  MISUSE(verbus_server_new(bad, "a", (verbus_server **)&made), words);
  MISUSE(verbus_client_new(bad, "a", (verbus_client **)&made), words);
  MISUSE(verbus_publisher_send(bad, "", 0, 0), words);
  MISUSE(verbus_publisher_loan(bad, 1, &made), words);
  MISUSE(verbus_publisher_send_loan(bad), words);
  MISUSE(verbus_publisher_drop_loan(bad), words);
  MISUSE(verbus_publisher_begin_batch(bad), words);
  MISUSE(verbus_publisher_end_batch(bad), words);
  MISUSE(verbus_publisher_send_gap(bad, 1), words);
  MISUSE(verbus_publisher_wait_for_subscribers(bad, 0, 0), words);
  MISUSE(verbus_subscriber_poll(bad, 1, on_item, NULL), words);
  MISUSE(verbus_subscriber_poll_while(bad, 1, NULL, NULL), words);
  MISUSE(verbus_subscriber_add(bad, "a"), words);
  MISUSE(verbus_subscriber_remove(bad, "a"), words);
  MISUSE(verbus_subscriber_is_done(bad), words);
  MISUSE(verbus_subscriber_is_complete(bad), words);
  MISUSE(verbus_publisher_next_position(bad, NULL), words);
  MISUSE(verbus_reply_send(bad, "", 0), words);
  MISUSE(verbus_reply_fail(bad, ""), words);
  MISUSE(verbus_reply_peer(bad) ? 0 : VERBUS_MISUSE, words);
  MISUSE(verbus_reply_time_left(bad, NULL), words);
  MISUSE(verbus_client_poll_while(bad, 1, NULL, NULL), words);
  MISUSE(verbus_client_wait_for_server(bad, 0), words);
  MISUSE(verbus_client_set_key(bad, NULL), words);
  MISUSE(verbus_client_request(bad, "", 0, 0, NULL), words);
  MISUSE(verbus_client_poll(bad, 1, on_outcome, NULL), words);
  MISUSE(verbus_client_call(bad, "", 0, 0, on_outcome, NULL), words);
  MISUSE(verbus_client_cancel(bad, 0), words);
  MISUSE(verbus_client_request_from(client, "", 0, span, 0, NULL), words);
  MISUSE(verbus_client_loan(bad, 1, 0, &made), words);
  MISUSE(verbus_client_send_loan(bad, NULL), words);
  MISUSE(verbus_client_drop_loan(bad), words);
  MISUSE(verbus_client_remote(bad, (verbus_remote **)&made), words);
  MISUSE(verbus_reply_send_from(bad, "", 0, span), words);
  MISUSE(verbus_reply_loan(bad, 1, &made), words);
  MISUSE(verbus_reply_send_loan(bad), words);
  MISUSE(verbus_reply_remote(bad, (verbus_remote **)&made), words);
  MISUSE(verbus_node_advertised_address(bad, &all), words);
  MISUSE(verbus_publisher_send_from(bad, "", 0, span, 0), words);
  MISUSE(verbus_receive_into(bad, 0, span), words);
  MISUSE(verbus_region_is_free(bad), words);
  MISUSE(verbus_region_release(bad, 0), words);
  MISUSE(verbus_region_release_later(bad, free, NULL), words);
  MISUSE(verbus_remote_expose(bad, span, VERBUS_READ, &token, (verbus_exposure **)&made), words);
  MISUSE(verbus_remote_get(bad, &token, 0, span, NULL), words);
  MISUSE(verbus_remote_put(bad, &token, 0, span, NULL), words);
  MISUSE(verbus_remote_batch(bad, NULL, 0, NULL), words);
  MISUSE(verbus_remote_poll(bad, 1, NULL, NULL), words);
  MISUSE(verbus_remote_wait_for(bad, 0, 0), words);
  MISUSE(verbus_wait_set_new(bad, (verbus_wait_set **)&made), words);
  MISUSE(verbus_wait_set_add(bad, node, 0), words);
  MISUSE(verbus_wait_set_remove(bad, 0), words);
  MISUSE(verbus_wait_set_wait(bad, 0, NULL), words);
  if (bad == server && strstr(words, "verbus_server")) return;
  MISUSE(verbus_server_poll(bad, 1, on_request, NULL), words);
  MISUSE(verbus_server_poll_while(bad, 1, NULL, NULL), words);
  MISUSE(verbus_wait(bad, 0), words);
  MISUSE(verbus_wait_any(&bad, 1, 0), words);
  if (bad) MISUSE(verbus_free(bad), words);
}

static void *from_another_thread(void *unused) {
  verbus_node *own;
  OK(verbus_node_new("shm://own", &own));
  refused_everywhere(node, "another thread's");
  OK(verbus_free(own));
  return unused;
}

static void bad_handles(void) {
  verbus_node *freed, *successor;
  pthread_t thread;
  refused_everywhere(NULL, "null");
  refused_everywhere(&thread, "not a handle");
  refused_everywhere(server, "is a verbus_server, not a");
  OK(verbus_node_new("shm://freed", &freed));
  OK(verbus_free(freed));
  OK(verbus_node_new("shm://successor", &successor));
  refused_everywhere(freed, "freed");
  OK(verbus_free(successor));
  OK(verbus_free(NULL));
  OK(pthread_create(&thread, NULL, from_another_thread, NULL));
  OK(pthread_join(thread, NULL));
}

static void bad_arguments(void) {
  verbus_node *no_node;
  verbus_subscriber *no_subscriber;
  const char *patterns[] = {"a", NULL};
  void *twice[3] = {subscriber, subscriber};
  static const char too_much[1025];
  int released = 0;
  MISUSE(verbus_node_new_with("shm://a", NULL, 1, NULL, on_release, &released, &no_node), "null pointer");
  MISUSE(verbus_node_new_with("shm://a", NULL, 0, NULL, on_release, &released, NULL), "null");
  GIVES(verbus_node_new_with("shm://a", too_much, sizeof too_much, NULL, on_release, &released, &no_node), VERBUS_TOO_LARGE, "1024");
  GIVES(released, 3, "");
  MISUSE(verbus_node_stats(node, NULL, NULL), "callback is null");
  MISUSE(verbus_host_stats(0, NULL, NULL), "callback is null");
  MISUSE(verbus_node_new(NULL, &no_node), "address is null");
  MISUSE(verbus_node_new("shm://a", NULL), "null");
  GIVES(verbus_node_new("smh://a", &no_node), VERBUS_INVALID, "shm");
  GIVES(verbus_node_new("shm://\xff", &no_node), VERBUS_INVALID, "UTF-8");
  MISUSE(verbus_subscriber_new(node, patterns, 2, &no_subscriber), "pattern is null");
  GIVES(verbus_subscriber_new(node, NULL, 0, &no_subscriber), VERBUS_INVALID, "not 0");
  MISUSE(verbus_subscriber_poll(subscriber, 1, NULL, NULL), "callback is null");
  MISUSE(verbus_subscriber_poll_while(subscriber, 1, NULL, NULL), "callback is null");
  MISUSE(verbus_subscriber_add(subscriber, NULL), "pattern is null");
  MISUSE(verbus_mirror_stream("day", NULL), "null");
  GIVES(verbus_node_set_first(node, 1), VERBUS_INVALID, "mirror");
  MISUSE(verbus_publisher_send(publisher, NULL, 1, 0), "null pointer");
  MISUSE(verbus_publisher_send(publisher, "", (size_t)-1, 0), "length");
  MISUSE(verbus_publisher_loan(publisher, 1, NULL), "null");
  GIVES(verbus_publisher_loan(publisher, (size_t)-1, &twice[2]), VERBUS_TOO_LARGE, "max_message");
  MISUSE(verbus_publisher_next_position(publisher, NULL), "null");
  OK(verbus_item_position(NULL).stream != 0);
  MISUSE(verbus_wait_any(twice, 2, 0), "twice");
  MISUSE(verbus_wait_any(twice, 0, 0), "1 or more");
  OK(verbus_client_cancel(client, 12345));
}

static void calls_out_of_turn(void) {
  void *space;
  char heard[8] = "";
  MISUSE(verbus_publisher_send_loan(publisher), "no loan");
  MISUSE(verbus_publisher_end_batch(publisher), "no batch");
  OK(verbus_publisher_begin_batch(publisher));
  MISUSE(verbus_publisher_begin_batch(publisher), "has a batch");
  OK(verbus_publisher_loan(publisher, 3, &space));
  GIVES(verbus_publisher_send(publisher, "", 0, 0), VERBUS_IN_USE, "loan");
  GIVES(verbus_node_close(node), VERBUS_IN_USE, "loan");
  OK(verbus_publisher_end_batch(publisher));
  memcpy(space, "bid", 3);
  OK(verbus_publisher_send_loan(publisher));
  while (verbus_subscriber_poll(subscriber, (size_t)-1, on_item, heard) == 0) GIVES(verbus_wait(subscriber, TIMEOUT), 1, "");
  OK(strcmp(heard, "bid"));
  // Left open, for verbus_free() to deal with.
  OK(verbus_publisher_loan(publisher, 3, &space));
}

static void a_reply_is_used_once(void) {
  verbus_reply *reply = NULL;
  int status = 1;
  int64_t left = 0;
  GIVES(verbus_client_wait_for_server(client, TIMEOUT), 1, "");
  OK(verbus_client_request(client, NULL, 0, VERBUS_FOREVER, NULL));
  while (verbus_server_poll(server, 1, on_request, &reply) == 0) GIVES(verbus_wait(server, TIMEOUT), 1, "");
  MISUSE(verbus_wait(reply, 0), "reply");
  MISUSE(verbus_reply_send(reply, NULL, 1), "null");
  MISUSE(verbus_reply_time_left(reply, NULL), "null");
  OK(verbus_reply_time_left(reply, &left));
  OK(left < TIMEOUT || verbus_reply_peer(reply)->role != VERBUS_ROLE_CLIENT);
  OK(verbus_free(reply));
  MISUSE(verbus_reply_send(reply, "", 0), "freed");
  while (verbus_client_poll(client, 1, on_outcome, &status) == 0) GIVES(verbus_wait(client, TIMEOUT), 1, "");
  GIVES(status, VERBUS_FAILED, "");
}

static void bad_settings(void) {
  const char *all = ">", *nobody = "shm://nobody", *checkpoint;
  struct {
    verbus_history known;
    uint64_t later;
  } history = {0};
  verbus_archive_options options = {0};
  verbus_position nowhere = {0, 0};
  verbus_subscriber *feed;
  verbus_archive *archive;
  verbus_confirmations *confirmations;
  int released = 0;
  MISUSE(verbus_subscriber_new_with(node, &all, 1, NULL, sizeof history, &feed), "history is null");
  MISUSE(verbus_subscriber_new_with(node, &all, 1, &history.known, sizeof &history, &feed), "sizeof");
  MISUSE(verbus_subscriber_new_with(node, &all, 1, &history.known, sizeof history, &feed), "start is null");
  history.known.start = "yesterday";
  GIVES(verbus_subscriber_new_with(node, &all, 1, &history.known, sizeof history, &feed), VERBUS_INVALID, "its zone");
  history.known.start = "last", history.known.archives = &nobody, history.known.archive_count = 1, history.later = 1;
  GIVES(verbus_subscriber_new_with(node, &all, 1, &history.known, sizeof history, &feed), VERBUS_UNSUPPORTED, "upgrade");
  history.later = 0;
  OK(verbus_subscriber_new_with(node, &all, 1, &history.known, sizeof history, &feed));
  MISUSE(verbus_subscriber_checkpoint(feed, NULL), "null");
  OK(verbus_subscriber_checkpoint(feed, &checkpoint));
  OK(strcmp(checkpoint, "last") | verbus_subscriber_is_caught_up(feed));
  GIVES(verbus_subscriber_checkpoint(subscriber, &checkpoint), VERBUS_INVALID, "with archives");

  options.release = on_release, options.context = &released;
  MISUSE(verbus_archive_new(nobody, NULL, &options, sizeof options, &archive), "folder is null");
  MISUSE(verbus_archive_new(nobody, "archive", &options, sizeof options, NULL), "null");
  GIVES(released, 2, "");
  OK(verbus_archive_new(nobody, "archive", &options, sizeof options, &archive));
  MISUSE(verbus_wait(archive, 0), "verbus_archive_wait");
  OK(*verbus_archive_served_address(archive) | verbus_archive_totals(archive, NULL, NULL, NULL));

  GIVES(verbus_confirmations_new(&nobody, 1, 2, &confirmations), VERBUS_INVALID, "2 copies");
  OK(verbus_confirmations_new(&nobody, 1, 1, &confirmations));
  GIVES(verbus_confirmations_track(confirmations, nowhere), VERBUS_INVALID, "no stream is 0");
  GIVES(verbus_confirmations_expect(confirmations, nowhere, "a", 1), VERBUS_INVALID, "no stream is 0");
  MISUSE(verbus_confirmations_confirmed(confirmations, 1, NULL, NULL), "null");
  OK(verbus_free(feed) | verbus_free(archive) | verbus_free(confirmations));
}

static void a_region_is_released_only_when_it_is_free(void) {
  char *memory = malloc(64);
  verbus_region *region, *constant;
  int released = 0;
  MISUSE(verbus_region_new(NULL, 1, &region), "null pointer");
  OK(verbus_region_new(memory, 64, &region) | verbus_region_new_read_only("text", 4, &constant));
  const verbus_span all = {region, 0, 64}, beyond = {region, 1, (size_t)-1}, text = {constant, 0, 4};
  GIVES(verbus_receive_into(subscriber, 0, beyond), VERBUS_INVALID, "not inside");
  GIVES(verbus_receive_into(subscriber, 0, text), VERBUS_INVALID, "read-only");
  GIVES(verbus_receive_into(subscriber, 257, all), VERBUS_TOO_LARGE, "256");
  MISUSE(verbus_receive_into(publisher, 0, all), "not a subscriber");
  MISUSE(verbus_cancel_receives(publisher), "not a subscriber");
  GIVES(verbus_wait(region, 0), 1, "");

  OK(verbus_receive_into(subscriber, 0, all) | verbus_region_is_free(region) | verbus_wait(region, 0));
  GIVES(verbus_publisher_send_from(publisher, "", 0, all, 0), VERBUS_IN_USE, "written");
  GIVES(verbus_free(region), VERBUS_IN_USE, "still in use");
  GIVES(verbus_region_release(region, 1000), VERBUS_TIMED_OUT, "still in use");
  OK(verbus_cancel_receives(subscriber));
  OK(verbus_region_release(region, 0) | verbus_free(constant));

  OK(verbus_region_new(memory, 64, &region));
  OK(verbus_receive_into(server, 0, (verbus_span){region, 0, 64}));
  OK(verbus_region_release_later(region, on_release, &released));
  OK(released);
  OK(verbus_cancel_receives(server));
  GIVES(released, 1, "");
  free(memory);
}

static void a_wait_takes_any_number_of_handles(void) {
  void *regions[3 * VERBUS_WAIT_MAX + 1] = {node};
  const size_t count = sizeof regions / sizeof *regions;
  for (size_t i = 1; i < count; i++) OK(verbus_region_new(NULL, 0, (verbus_region **)&regions[i]));
  GIVES(verbus_wait_any(regions, count, TIMEOUT), 1, "");
  for (size_t i = 1; i < count; i++) OK(verbus_free(regions[i]));
}

int main(int count, char **arguments) {
  const char *all = ">";
  OK(verbus_node_new(arguments[count - 1], &node));
  OK(verbus_publisher_new(node, "quotes", &publisher));
  OK(verbus_subscriber_new(node, &all, 1, &subscriber));
  OK(verbus_server_new(node, "orders", &server));
  OK(verbus_client_new(node, "orders", &client));
  GIVES(verbus_publisher_wait_for_subscribers(publisher, 1, TIMEOUT), 1, "");
  bad_handles();
  bad_arguments();
  a_region_is_released_only_when_it_is_free();
  calls_out_of_turn();
  a_reply_is_used_once();
  bad_settings();
  a_wait_takes_any_number_of_handles();
  OK(verbus_free(node) | verbus_free(publisher) | verbus_free(subscriber) | verbus_free(server) | verbus_free(client));
  puts("passed");
}
