// verbus for C. Generated from ffi/src by `UPDATE=1 cargo test -p verbus-ffi`; do not edit.
//
// - A result below zero is a verbus_status, which verbus_last_error() describes.
// - A handle belongs to the thread that made it, and is freed when that ends. One that is null,
//   freed, of the wrong type, another thread's or made before a fork gives VERBUS_MISUSE.
// - Timeouts are in nanoseconds. A negative one never expires.
// - What a callback is given lasts until it returns. It may use any other handle of the thread.
//   It must not throw or longjmp.
// - Later releases may add enumerators, and fields at the end of a struct.

#ifndef VERBUS_H
#define VERBUS_H

#include <stddef.h>
#include <stdint.h>

#define VERBUS_VERSION "0.1.0"

// A timeout that never expires.
#define VERBUS_FOREVER -1

// The peer may get.
#define VERBUS_READ 1

// The peer may put.
#define VERBUS_WRITE 2

// A wait takes any number of handles, and allocates nothing for up to this many.
#define VERBUS_WAIT_MAX 64

// The part that an endpoint plays.
typedef enum verbus_role {
  // One that this header does not know.
  VERBUS_ROLE_OTHER = 0,
  VERBUS_ROLE_PUBLISHER = 1,
  VERBUS_ROLE_SUBSCRIBER = 2,
  VERBUS_ROLE_SERVER = 3,
  VERBUS_ROLE_CLIENT = 4,
} verbus_role;

// Why a call failed.
typedef enum verbus_status {
  // Success.
  VERBUS_OK = 0,
  // There is no room now. Wait on the handle, then try again.
  VERBUS_BACK_PRESSURED = -1,
  // A bad handle, a null pointer, or calls in the wrong order.
  VERBUS_MISUSE = -2,
  // An address, option, topic, pattern or service name is not valid.
  VERBUS_INVALID = -3,
  // This build, host or device cannot do what the address asks for.
  VERBUS_UNSUPPORTED = -4,
  // Someone else has the address, lane or service, or a loan is open.
  VERBUS_IN_USE = -5,
  // A limit was reached: memory, locked memory, descriptors, peers or topics.
  VERBUS_EXHAUSTED = -6,
  // The time allowed ran out.
  VERBUS_TIMED_OUT = -7,
  // Nobody answers at the address.
  VERBUS_UNREACHABLE = -8,
  // The peer refused the connection.
  VERBUS_REFUSED = -9,
  // The peer died, or the link to it broke.
  VERBUS_PEER_LOST = -10,
  // The peer has another version, or sent bytes that cannot be parsed.
  VERBUS_PROTOCOL = -11,
  // The server does not have the service.
  VERBUS_UNKNOWN_SERVICE = -12,
  // A message, request or reply is over a size limit.
  VERBUS_TOO_LARGE = -13,
  // The stream has ended.
  VERBUS_CLOSED = -14,
  // Any other failure of the operating system or the device.
  VERBUS_IO = -15,
  // No server saw the request, so it is safe to send again.
  VERBUS_NEVER_SENT = -16,
  // The server may or may not have acted on the request.
  VERBUS_OUTCOME_UNKNOWN = -17,
  // The server answered with an error.
  VERBUS_FAILED = -18,
  // A fault in verbus itself. Free the handle.
  VERBUS_INTERNAL = -19,
  // Too few archives have some messages, so they will never be confirmed.
  VERBUS_LOST = -20,
} verbus_status;

// What an event is about.
typedef enum verbus_event_kind {
  // Something that only `text` describes.
  VERBUS_EVENT_OTHER = 0,
  // `peer` connected.
  VERBUS_EVENT_PEER_UP = 1,
  // `peer` left or was lost.
  VERBUS_EVENT_PEER_DOWN = 2,
  // `peer` is `count` messages behind.
  VERBUS_EVENT_SLOW_PEER = 3,
  // A subscriber has read `stream` to its end.
  VERBUS_EVENT_STREAM_ENDED = 4,
  // A publisher has come back as `stream`.
  VERBUS_EVENT_RESTARTED = 5,
  // The node is in its multicast group.
  VERBUS_EVENT_JOINED = 6,
  // Something went wrong that the node is working around.
  VERBUS_EVENT_WARNING = 7,
  // `count` events were discarded because nobody polled them.
  VERBUS_EVENT_OVERFLOW = 8,
  // Under `?slow=block`, `peer` went without a goodbye, and had not confirmed `count` messages.
  VERBUS_EVENT_SUBSCRIBER_LOST = 9,
  // A subscriber has lost a mirror of `stream`, which goes on with `count` others.
  VERBUS_EVENT_MIRROR_LOST = 10,
  // An error: a mirror of `stream` has sent a different message, or has reused a session that had
  // ended. The subscriber ignores that mirror, and is no longer complete.
  VERBUS_EVENT_MIRROR_CONFLICT = 11,
} verbus_event_kind;

// What an item is.
typedef enum verbus_item_kind {
  // A message.
  VERBUS_ITEM_MESSAGE = 1,
  // `lost` messages, from `sequence` on, will never arrive. It counts those of every topic.
  VERBUS_ITEM_GAP = 2,
  // The publisher ended the stream, and everything before that has been seen.
  VERBUS_ITEM_END = 3,
  // The publisher was lost, or stopped without closing.
  VERBUS_ITEM_INTERRUPTED = 4,
  // Every verbus_subscriber_add() and verbus_subscriber_remove() so far holds from `sequence` on.
  // Only a subscriber that calls those gets it.
  VERBUS_ITEM_CHANGED = 5,
  // History is over, and what follows is live. It is of no stream. Only a subscriber with
  // archives gets it.
  VERBUS_ITEM_CAUGHT_UP = 6,
} verbus_item_kind;

// Stores every stream at one address, and serves their history. Its warnings go to stderr.
typedef struct verbus_archive verbus_archive;

// Sends requests to one service. Each gets exactly one outcome, and none is ever sent twice.
typedef struct verbus_client verbus_client;

// Tells a publisher which of its messages are synced to disk at enough archives.
typedef struct verbus_confirmations verbus_confirmations;

// A span that one peer may get from or put into. Freeing it revokes the token, which is complete
// when the region is free.
typedef struct verbus_exposure verbus_exposure;

// One thread's use of one address. Its handles go on working after it is freed.
typedef struct verbus_node verbus_node;

// Sends the messages of one topic. All the publishers of a node share one stream.
typedef struct verbus_publisher verbus_publisher;

// Memory of your own that verbus sends from, receives into or exposes, with no copy where the
// fabric allows. Each such call uses a span of it. Do not write a span that is in use, nor read one
// that verbus or a peer may write. verbus_wait() on a region waits until no span is in use.
typedef struct verbus_region verbus_region;

// One end of a connection between a client and a server, for get and put. Those of one connection
// share its completions. It does not keep the connection open.
typedef struct verbus_remote verbus_remote;

// Answers one request, at once or later. Answering frees it.
typedef struct verbus_reply verbus_reply;

// Answers the requests for one service.
typedef struct verbus_server verbus_server;

// Receives the messages that match its patterns, from every publisher at its address.
typedef struct verbus_subscriber verbus_subscriber;

// Says which of any number of handles are ready, at a cost that follows the ready ones. It can be
// waited on and armed like any other handle.
typedef struct verbus_wait_set verbus_wait_set;

// The other end of a connection.
typedef struct verbus_peer {
  enum verbus_role role;
  // Such as "10.1.0.9:40112". On shared memory it is a label with its process id.
  const char *remote;
  // Our end of the connection, in the same form.
  const char *local;
  // Its stream if it is a publisher, or 0.
  uint64_t stream;
  // Its `?name=`, or "". The peer chose it, so it proves nothing.
  const char *name;
  // 1 if it uses shared memory, by `shm://` or by `?local=shm`.
  int is_shm;
} verbus_peer;

// Decides whether `peer`, which shows this private data, may connect. It returns null to accept,
// or the reason for a refusal, which is copied at once and sent to the peer.
//
// It may run on any thread, and on several at once. It must be quick, and must not call verbus.
typedef const char *(*verbus_on_accept)(void *context,
                                        const struct verbus_peer *peer,
                                        const void *private_data,
                                        size_t len);

// Is called once, on any thread, when a hook's `context` will not be used again.
typedef void (*verbus_on_release)(void *context);

// An archive's settings. Zeros keep everything, uncompressed, and serve nothing.
typedef struct verbus_archive_options {
  // The address on which it serves history and confirmations, on any unicast fabric.
  const char *serve;
  // Where other archives of the same streams serve. What this one missed is fetched from them.
  const char *const *peers;
  size_t peer_count;
  // The oldest segments are deleted while all together are larger than this.
  uint64_t keep_bytes;
  // A segment is deleted once its newest message is older than this.
  int64_t keep_ns;
  // "none", "lz4" or "zstd".
  const char *compression;
  // The size at which a new segment begins.
  uint64_t segment_bytes;
  // If not 0, it stops recording once every publisher is done, and goes on serving.
  int until_end;
  // These five are for the archive's nodes, as in verbus_node_new_with().
  const void *private_data;
  size_t private_data_len;
  verbus_on_accept accept;
  verbus_on_release release;
  void *context;
} verbus_archive_options;

// Some bytes of a region. A call gives VERBUS_IN_USE if it would write bytes that are being read,
// or read bytes that are being written. Only a put may do the latter.
typedef struct verbus_span {
  struct verbus_region *region;
  size_t offset;
  size_t len;
} verbus_span;

// The outcome of a request.
typedef struct verbus_outcome {
  // VERBUS_OK, VERBUS_NEVER_SENT, VERBUS_OUTCOME_UNKNOWN or VERBUS_FAILED.
  enum verbus_status status;
  // What verbus_client_request() gave, or 0 for a call.
  uint64_t id;
  // The reply, aligned to 8 bytes. On failure, the error message, with no NUL.
  const void *data;
  size_t len;
  // The rest of a reply that went in a span of verbus_receive_into(), or null.
  void *placed;
  size_t placed_len;
} verbus_outcome;

typedef void (*verbus_on_outcome)(void *context, const struct verbus_outcome *outcome);

typedef int (*verbus_while_outcome)(void *context, const struct verbus_outcome *outcome);

// Identifies one message, even after a bridge has forwarded it. As text it is "%016" PRIx64 ":%"
// PRIu64.
typedef struct verbus_position {
  uint64_t stream;
  uint64_t sequence;
} verbus_position;

// Something that happened to a node's connections. Fields that do not apply are "" or 0.
typedef struct verbus_event {
  enum verbus_event_kind kind;
  // A line for a log.
  const char *text;
  // The other end, such as "10.1.0.9:40112".
  const char *peer;
  uint64_t stream;
  uint64_t count;
  // The peer's `?name=`.
  const char *peer_name;
} verbus_event;

typedef void (*verbus_on_event)(void *context, const struct verbus_event *event);

typedef int (*verbus_while_event)(void *context, const struct verbus_event *event);

// A subscriber's archives, and where it starts. Start from zeros.
typedef struct verbus_history {
  // The addresses on which they serve.
  const char *const *archives;
  size_t archive_count;
  // "start", "last", "live", an RFC 3339 time, a position as text, or a checkpoint.
  const char *start;
  // How long missing messages are waited for while no archive brings any, before they become a
  // gap. 0 is the default.
  int64_t timeout_ns;
  // If not 0, that limit holds for the start too, which otherwise waits for an archive.
  int is_optional;
} verbus_history;

// Names an exposure to the peer that it was made for. Send these bytes in any message.
typedef struct verbus_token {
  uint8_t bytes[24];
} verbus_token;

// One get or put of a batch.
typedef struct verbus_transfer {
  // VERBUS_READ to get, or VERBUS_WRITE to put.
  int direction;
  struct verbus_token token;
  // Into the exposed span, in bytes.
  size_t offset;
  // Your own memory, which also gives the length.
  struct verbus_span span;
} verbus_transfer;

// The end of a get, a put or a batch. Its spans are no longer in use after VERBUS_OK.
typedef struct verbus_completion {
  // On failure, verbus_last_error() has the cause.
  enum verbus_status status;
  uint64_t id;
} verbus_completion;

typedef void (*verbus_on_completion)(void *context, const struct verbus_completion *completion);

// A request.
typedef struct verbus_request {
  // Aligned to 8 bytes.
  const void *data;
  size_t len;
  // You must send, fail or free it. A client with `?in_flight=` unanswered requests is not read
  // from.
  struct verbus_reply *reply;
  // The rest of a request that went in a span of verbus_receive_into(), or null.
  void *placed;
  size_t placed_len;
} verbus_request;

typedef void (*verbus_on_request)(void *context, const struct verbus_request *request);

typedef int (*verbus_while_request)(void *context, const struct verbus_request *request);

// The counters of one endpoint, or of one of its peers. They are those of `verbus stats`.
// An endpoint's include its peers, past and present.
typedef struct verbus_stats {
  // Tells this endpoint or peer from all others of its process, past or present.
  uint64_t id;
  // The node's address, without its options.
  const char *address;
  // The node's `?name=`, or "".
  const char *node;
  // What our end is.
  enum verbus_role role;
  // Its stream id, patterns or service.
  const char *name;
  // A server's lane, or -1.
  int32_t lane;
  // The peer that these counters are about, or null if they are the endpoint's own.
  const struct verbus_peer *peer;
  uint64_t messages_sent;
  uint64_t bytes_sent;
  uint64_t messages_received;
  uint64_t bytes_received;
  uint64_t back_pressured;
  uint64_t lag;
  uint64_t lost;
  uint64_t reconnects;
  uint64_t late_replies;
  uint64_t frames_sent;
  uint64_t frames_received;
  uint64_t inline_sends;
  uint64_t remote_reads;
  uint64_t receiver_not_ready;
  uint64_t naks_sent;
  uint64_t naks_received;
  uint64_t repairs;
  uint64_t duplicates;
  uint64_t foreign;
  uint64_t expired;
  uint64_t bytes_copied;
  uint64_t gets;
  uint64_t puts;
  uint64_t bytes_transferred;
} verbus_stats;

typedef void (*verbus_on_stats)(void *context, const struct verbus_stats *stats);

// The counters of one process.
typedef struct verbus_process_stats {
  uint32_t pid;
  // A random number that tells it from others with the same `pid`.
  uint64_t instance;
  // The file name of its program, or "" if its counters could not be read.
  const char *command;
  // 1 if it answered in time. One that is stopped can usually be read all the same.
  int is_responding;
  // Why `stats` is empty or incomplete, or "".
  const char *problem;
  // Its endpoints, each followed by its peers.
  const struct verbus_stats *const *stats;
  size_t count;
} verbus_process_stats;

typedef void (*verbus_on_process_stats)(void *context, const struct verbus_process_stats *process);

// A message, or news of its stream. Fields that do not apply are empty or 0.
typedef struct verbus_item {
  enum verbus_item_kind kind;
  // Aligned to 8 bytes.
  const void *data;
  size_t len;
  // It does not end with a NUL.
  const char *topic;
  size_t topic_len;
  // Identifies one run of one publisher.
  uint64_t stream;
  // Counts from 0 across the stream's topics.
  uint64_t sequence;
  uint64_t lost;
  // When a message was sent, in nanoseconds since 1970, if its publisher has `?stamp=on`.
  uint64_t sent_at_ns;
  // The rest of a message that went in a span of verbus_receive_into(), or null.
  void *placed;
  size_t placed_len;
} verbus_item;

typedef void (*verbus_on_item)(void *context, const struct verbus_item *item);

typedef int (*verbus_while_item)(void *context, const struct verbus_item *item);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library that is running, such as "0.1.0". VERBUS_VERSION is the header's.
const char *verbus_version(void);

// Starts to store every stream on `address` in `folder`, which is made if need be. It returns once
// the archive listens. `options_size` is `sizeof *options`.
int verbus_archive_new(const char *address,
                       const char *folder,
                       const struct verbus_archive_options *options,
                       size_t options_size,
                       struct verbus_archive **archive);

// The address that it records, with the real port if it listens there, or null on failure. It
// lasts until the archive is freed.
const char *verbus_archive_address(struct verbus_archive *archive);

// The same for the address on which it serves, which is "" if there is none.
const char *verbus_archive_served_address(struct verbus_archive *archive);

// Waits until the archive stops recording. Returns 1 once `until_end` is met and all is on disk,
// 0 after the timeout, or the archive's failure: a full disk, say, or under `until_end` an
// interrupted stream.
int verbus_archive_wait(struct verbus_archive *archive, int64_t timeout_ns);

// Gives what it has received since it was started, and the messages in gaps. Each may be null.
int verbus_archive_totals(struct verbus_archive *archive,
                          uint64_t *messages,
                          uint64_t *bytes,
                          uint64_t *lost);

// Syncs what it has and stops it, and returns its failure if it has had one. It frees nothing.
// verbus_free() stops it in the same way, but reports no failure.
int verbus_archive_close(struct verbus_archive *archive);

// Makes a client of `service`. It connects in the background, and reconnects when needed.
int verbus_client_new(struct verbus_node *node, const char *service, struct verbus_client **client);

// Waits until every lane of the server is connected, and returns how many there are. On an
// address list, one such server is enough.
int verbus_client_wait_for_server(struct verbus_client *client, int64_t timeout_ns);

// Sends the following requests to lane `*key % lanes`, or with null to each lane in turn.
int verbus_client_set_key(struct verbus_client *client, const uint64_t *key);

// Sends a request, whose outcome comes from verbus_client_poll() within about `timeout_ns`. Never
// waits. `id` may be null.
int verbus_client_request(struct verbus_client *client,
                          const void *data,
                          size_t len,
                          int64_t timeout_ns,
                          uint64_t *id);

// The same with a header and then a span, as verbus_publisher_send_from() sends them.
int verbus_client_request_from(struct verbus_client *client,
                               const void *header,
                               size_t header_len,
                               struct verbus_span span,
                               int64_t timeout_ns,
                               uint64_t *id);

// Lends the space for a request of `len` bytes, aligned to 8. It holds stale bytes, so write all of
// it. Until the loan is sent or dropped, the client's other calls give VERBUS_IN_USE. Never waits.
int verbus_client_loan(struct verbus_client *client, size_t len, int64_t timeout_ns, void **data);

// Sends the open loan. Its space must not be touched again. `id` may be null.
int verbus_client_send_loan(struct verbus_client *client, uint64_t *id);

// Gives the open loan back, and sends nothing.
int verbus_client_drop_loan(struct verbus_client *client);

// Passes the outcomes of up to `limit` requests to `callback`, and returns how many. Never waits.
int verbus_client_poll(struct verbus_client *client,
                       size_t limit,
                       verbus_on_outcome callback,
                       void *context);

// The same, but it ends once `callback` returns 0. The other outcomes stay queued.
int verbus_client_poll_while(struct verbus_client *client,
                             size_t limit,
                             verbus_while_outcome callback,
                             void *context);

// Sends a request and waits for its outcome. `callback` gets the reply, and a failure is the
// result.
int verbus_client_call(struct verbus_client *client,
                       const void *data,
                       size_t len,
                       int64_t timeout_ns,
                       verbus_on_outcome callback,
                       void *context);

// Cancels a request, and returns 1 if it had no outcome yet. The server may still act on it.
int verbus_client_cancel(struct verbus_client *client, uint64_t id);

// Asks `count` archives, by the addresses on which they serve, what is on disk at `copies` of them.
int verbus_confirmations_new(const char *const *archives,
                             size_t count,
                             size_t copies,
                             struct verbus_confirmations **confirmations);

// Follows a stream from `first`, which is usually the publisher's next position before it sends.
int verbus_confirmations_track(struct verbus_confirmations *confirmations,
                               struct verbus_position first);

// Gives the bytes that a mirror has sent at `at`, in order, so that only archives with the same bytes
// confirm them. It follows the stream from there if need be.
int verbus_confirmations_expect(struct verbus_confirmations *confirmations,
                                struct verbus_position at,
                                const void *data,
                                size_t len);

// Stops following a stream.
int verbus_confirmations_untrack(struct verbus_confirmations *confirmations, uint64_t stream);

// Takes the archives' answers, and returns how many of them confirmed more. Never waits. When gaps
// leave too few archives for a message, it gives VERBUS_LOST once, and goes on after them.
int verbus_confirmations_poll(struct verbus_confirmations *confirmations);

// Gives the numbers that are on disk as of the last poll or wait: from `first`, which follows the
// last gap that was reported, to just before `next`. Fails if the stream is not tracked.
int verbus_confirmations_confirmed(struct verbus_confirmations *confirmations,
                                   uint64_t stream,
                                   uint64_t *first,
                                   uint64_t *next);

// Waits until every tracked message before `next`, which is usually the publisher's next position,
// is on disk. End any batch first. Fails with VERBUS_TIMED_OUT, or as a poll does.
int verbus_confirmations_wait_until(struct verbus_confirmations *confirmations,
                                    struct verbus_position next,
                                    int64_t timeout_ns);

// Hands the events since the last call to `callback`, and returns how many. It works after a close.
int verbus_node_poll_events(struct verbus_node *node, verbus_on_event callback, void *context);

// The same, but it ends once `callback` returns 0. The other events stay queued.
int verbus_node_poll_events_while(struct verbus_node *node,
                                  verbus_while_event callback,
                                  void *context);

// Frees a handle of any type, in any order. Null is allowed.
//
// Freeing the last of a node and its publishers interrupts the stream, like verbus_node_abort():
// only verbus_node_close() ends it.
// Freeing a reply answers its request with an error.
// A region that is in use gives VERBUS_IN_USE, and stays.
int verbus_free(void *handle);

// Makes a subscriber that starts in the archives, goes on live, and fills its gaps from them. Each
// message comes once and in order. `history_size` is `sizeof *history`.
int verbus_subscriber_new_with(struct verbus_node *node,
                               const char *const *patterns,
                               size_t count,
                               const struct verbus_history *history,
                               size_t history_size,
                               struct verbus_subscriber **subscriber);

// Gives the `start` with which a later subscriber goes on just after the items that callbacks have
// had. Take it between polls, and store it together with their effects. The text lasts until the
// next such call, or until the subscriber is freed. Fails unless it has archives.
int verbus_subscriber_checkpoint(struct verbus_subscriber *subscriber, const char **checkpoint);

// Returns 0 while it has history from archives to hand over, or waits for some, and otherwise 1.
int verbus_subscriber_is_caught_up(struct verbus_subscriber *subscriber);

// Makes a node on `address`, such as "shm://prices" or "rdma://10.1.0.7:7000?slow=drop".
int verbus_node_new(const char *address, struct verbus_node **node);

// The same, with the settings that an address cannot hold. Each may be null.
//
// Up to 1,024 bytes of `private_data` are shown, unencrypted, to whoever this node dials.
// `accept` is asked about each peer that dials this node. It gets `context`, which must last until
// `release` gets it: after the node and all that it made are freed, or when this call fails.
int verbus_node_new_with(const char *address,
                         const void *private_data,
                         size_t len,
                         verbus_on_accept accept,
                         verbus_on_release release,
                         void *context,
                         struct verbus_node **node);

// The address without its options, or null on failure. Once the node listens, it has the real port
// in place of 0. It lasts until the node is freed, or until that port changes.
const char *verbus_node_address(struct verbus_node *node);

// Stores the address that a peer on another host dials: a wildcard is replaced by one of this host's
// addresses, and it has the options that both ends must share. Make the publisher or the server
// first. It lasts until the node is freed, or until it changes.
int verbus_node_advertised_address(struct verbus_node *node,
                                   const char **address);

// Waits until all that the node's publishers accepted has reached every subscriber's host.
int verbus_node_flush(struct verbus_node *node, int64_t timeout_ns);

// Delivers what was accepted, and ends the stream. Fails if a subscriber takes nothing for
// `?linger=`. It frees nothing.
int verbus_node_close(struct verbus_node *node);

// The same for a stream that is incomplete: subscribers get VERBUS_ITEM_INTERRUPTED.
int verbus_node_abort(struct verbus_node *node);

// Gives a mirror's first message this number, as `?first=` does. Call it before making a publisher.
int verbus_node_set_first(struct verbus_node *node, uint64_t number);

// Gives the stream that every publisher with `?mirror=SESSION` sends.
int verbus_mirror_stream(const char *session, uint64_t *stream);

// Makes a publisher of `topic`: words with dots between them. The first one starts listening.
int verbus_publisher_new(struct verbus_node *node,
                         const char *topic,
                         struct verbus_publisher **publisher);

// Sends a copy of `data`. With no room after `timeout_ns`, which may be 0, it is back-pressured.
int verbus_publisher_send(struct verbus_publisher *publisher,
                          const void *data,
                          size_t len,
                          int64_t timeout_ns);

// Sends one message: a copy of a header of up to 256 bytes, and then the bytes of `span`, which
// stays in use until they have been delivered. It waits for room as verbus_publisher_send() does.
int verbus_publisher_send_from(struct verbus_publisher *publisher,
                               const void *header,
                               size_t header_len,
                               struct verbus_span span,
                               int64_t timeout_ns);

// Lends the space for a message of `len` bytes, aligned to 8. It holds stale bytes, so write all
// of it. Until the loan is sent or dropped, the node's other sends give VERBUS_IN_USE. Never
// waits.
int verbus_publisher_loan(struct verbus_publisher *publisher, size_t len, void **data);

// Sends the open loan. Its space must not be touched again.
int verbus_publisher_send_loan(struct verbus_publisher *publisher);

// Gives the open loan back, and sends nothing.
int verbus_publisher_drop_loan(struct verbus_publisher *publisher);

// Packs what all the node's publishers send, until verbus_publisher_end_batch().
int verbus_publisher_begin_batch(struct verbus_publisher *publisher);

// Sends the batch.
int verbus_publisher_end_batch(struct verbus_publisher *publisher);

// Tells subscribers that `count` messages were lost before they reached this publisher.
int verbus_publisher_send_gap(struct verbus_publisher *publisher, uint64_t count);

// Stores the position of the next message that any of the node's publishers sends.
int verbus_publisher_next_position(struct verbus_publisher *publisher,
                                   struct verbus_position *position);

// Waits until the next message will reach `count` subscribers, and returns how many there are.
int verbus_publisher_wait_for_subscribers(struct verbus_publisher *publisher,
                                          size_t count,
                                          int64_t timeout_ns);

// Makes a region of `len` bytes, which must last until it is released.
int verbus_region_new(void *data, size_t len, struct verbus_region **region);

// The same for memory that verbus must never write, such as a file that is mapped for reading.
int verbus_region_new_read_only(const void *data, size_t len, struct verbus_region **region);

// Returns 1 if no span of it is in use.
int verbus_region_is_free(struct verbus_region *region);

// Waits until no span is in use, and frees the handle. After success you may free() the memory.
// After VERBUS_TIMED_OUT the handle and its uses remain. verbus_free() is the same with no wait,
// and gives VERBUS_IN_USE.
int verbus_region_release(struct verbus_region *region, int64_t timeout_ns);

// Frees the handle now, and calls `release` once no span is in use: perhaps at once, perhaps on
// another thread. It must not call verbus. With `free` and the memory as `context`, verbus owns it.
int verbus_region_release_later(struct verbus_region *region,
                                verbus_on_release release,
                                void *context);

// Posts `span` on a subscriber, a server or a client. The next message that is longer than
// `header_len`, and whose rest fits, goes in the oldest posted span: its `data` is the header, and
// `placed` is the rest. The span is no longer in use when your callback runs.
int verbus_receive_into(void *handle, size_t header_len, struct verbus_span span);

// Takes back the spans that are posted on a subscriber, a server or a client.
int verbus_cancel_receives(void *handle);

// The connection that the client's next request would take. It fails unless that is up, so call
// verbus_client_wait_for_server() first.
int verbus_client_remote(struct verbus_client *client, struct verbus_remote **remote);

// The connection on which a request came. Ask before you answer.
int verbus_reply_remote(struct verbus_reply *reply, struct verbus_remote **remote);

// Lets the peer use `span`, and stores the token for it. `access` is VERBUS_READ, VERBUS_WRITE or
// both. The span is in use until the exposure is freed.
int verbus_remote_expose(struct verbus_remote *remote,
                         struct verbus_span span,
                         int access,
                         struct verbus_token *token,
                         struct verbus_exposure **exposure);

// Stores the length of the span that a token names.
int verbus_token_len(const struct verbus_token *token, size_t *len);

// Starts to fill `span` from the peer's memory, `offset` bytes into what `token` names. Never
// waits. `id` may be null. Transfers are not ordered, among themselves or with messages.
int verbus_remote_get(struct verbus_remote *remote,
                      const struct verbus_token *token,
                      size_t offset,
                      struct verbus_span span,
                      uint64_t *id);

// The same from `span` to the peer's memory. Wait for its completion before you tell the peer.
int verbus_remote_put(struct verbus_remote *remote,
                      const struct verbus_token *token,
                      size_t offset,
                      struct verbus_span span,
                      uint64_t *id);

// Starts all of `count` transfers or none. They have one completion, with the first error.
int verbus_remote_batch(struct verbus_remote *remote,
                        const struct verbus_transfer *transfers,
                        size_t count,
                        uint64_t *id);

// Passes up to `limit` completions to `callback`, which may start more transfers on this remote,
// and returns how many. Never waits.
int verbus_remote_poll(struct verbus_remote *remote,
                       size_t limit,
                       verbus_on_completion callback,
                       void *context);

// Waits for one completion, which no poll then reports, and returns its status. After
// VERBUS_TIMED_OUT the transfer is still in flight.
int verbus_remote_wait_for(struct verbus_remote *remote, uint64_t id, int64_t timeout_ns);

// Makes a server of `service`, which is named like a topic, and starts listening.
int verbus_server_new(struct verbus_node *node, const char *service, struct verbus_server **server);

// Hands up to `limit` requests to `callback`, and returns how many. Never waits. A request whose
// deadline has passed is not handed over, and counts as `expired`.
int verbus_server_poll(struct verbus_server *server,
                       size_t limit,
                       verbus_on_request callback,
                       void *context);

// The same, but it ends once `callback` returns 0. The other requests stay queued.
int verbus_server_poll_while(struct verbus_server *server,
                             size_t limit,
                             verbus_while_request callback,
                             void *context);

// The client that made the request, or null on failure. It lasts until this thread asks again.
const struct verbus_peer *verbus_reply_peer(struct verbus_reply *reply);

// Gives the time to the request's deadline, or 0 once that has passed. Check it before you act on
// a request that you have kept.
int verbus_reply_time_left(struct verbus_reply *reply, int64_t *left_ns);

// Answers with a copy of `data`. Never waits. If it is too large, both ends get that error.
int verbus_reply_send(struct verbus_reply *reply, const void *data, size_t len);

// Answers with a header and then a span, as verbus_publisher_send_from() sends them. If the span is
// refused, the request is still unanswered.
int verbus_reply_send_from(struct verbus_reply *reply,
                           const void *header,
                           size_t header_len,
                           struct verbus_span span);

// Lends the space for an answer of `len` bytes, aligned to 8. It holds stale bytes, so write all of
// it. If there is no such space, both ends get the error, and the reply is freed.
int verbus_reply_loan(struct verbus_reply *reply, size_t len, void **data);

// Answers with the open loan. Its space must not be touched again.
int verbus_reply_send_loan(struct verbus_reply *reply);

// Answers with VERBUS_FAILED and `reason`, which is cut to 1,024 bytes.
int verbus_reply_fail(struct verbus_reply *reply, const char *reason);

// Hands `callback` the counters of each of the node's endpoints, followed by those of the peers
// that it has now. Returns how many there were.
int verbus_node_stats(struct verbus_node *node, verbus_on_stats callback, void *context);

// Hands `callback` the counters of each process that `verbus stats` would show, and returns how
// many there were. It waits up to `timeout_ns` for those that do not answer.
int verbus_host_stats(int64_t timeout_ns, verbus_on_process_stats callback, void *context);

// The cause of this thread's latest failure, and the fix where there is one. It is never null,
// and lasts until the thread's next failure.
const char *verbus_last_error(void);

// The position of a message, of a change, or of the first message that a gap lacks. For null it is
// zeros.
struct verbus_position verbus_item_position(const struct verbus_item *item);

// Makes a subscriber to the topics that match any of `count` patterns, in which `*` is one word
// and a final `>` is one or more. It connects in the background, and reconnects when needed.
int verbus_subscriber_new(struct verbus_node *node,
                          const char *const *patterns,
                          size_t count,
                          struct verbus_subscriber **subscriber);

// Hands up to `limit` items to `callback`, and returns how many. Never waits.
int verbus_subscriber_poll(struct verbus_subscriber *subscriber,
                           size_t limit,
                           verbus_on_item callback,
                           void *context);

// The same, but it ends once `callback` returns 0. What follows that item stays queued.
int verbus_subscriber_poll_while(struct verbus_subscriber *subscriber,
                                 size_t limit,
                                 verbus_while_item callback,
                                 void *context);

// Adds a pattern, without waiting. The others lose and repeat nothing. Each stream then brings a
// VERBUS_ITEM_CHANGED, from whose position on every message that fits is delivered.
int verbus_subscriber_add(struct verbus_subscriber *subscriber, const char *pattern);

// Removes a pattern, written as it was added. No later poll brings a message that fits only that
// one. VERBUS_ITEM_CHANGED follows.
int verbus_subscriber_remove(struct verbus_subscriber *subscriber, const char *pattern);

// Returns 1 if every publisher is done: some stream has ended or been interrupted, none is open,
// and nothing waits to be read. Ask after each poll, even one that handed over nothing.
int verbus_subscriber_is_done(struct verbus_subscriber *subscriber);

// Returns 1 if no stream is interrupted and no mirrors conflict: each stream has ended, or is
// still going.
int verbus_subscriber_is_complete(struct verbus_subscriber *subscriber);

// Makes an empty set for this thread's handles, of any node. It waits as `node`'s `?wait=` says.
int verbus_wait_set_new(struct verbus_node *node, struct verbus_wait_set **set);

// Adds any handle that verbus_wait() takes, under a key that no other has. Freeing the handle
// removes it.
int verbus_wait_set_add(struct verbus_wait_set *set, void *handle, uint64_t key);

// Removes the handle that has `key`, and returns 1 if there was one.
int verbus_wait_set_remove(struct verbus_wait_set *set, uint64_t key);

// Waits until some handles are ready, and returns how many, or 0 after the timeout. `*keys` then
// points at their keys, until the set's next wait. A key comes again until its handle is polled dry.
int verbus_wait_set_wait(struct verbus_wait_set *set,
                         int64_t timeout_ns,
                         const uint64_t **keys);

// Waits, as `?wait=` says, until a poll of `handle` has something to do, or its refused send has
// room. Returns 1 then, or 0 after the timeout. A signal does not end it.
int verbus_wait(void *handle, int64_t timeout_ns);

// The same for any of `count` handles, on whatever fabrics they are. For many, a verbus_wait_set
// is quicker.
int verbus_wait_any(void *const *handles, size_t count, int64_t timeout_ns);

// A descriptor for your own event loop to watch for reading, which all the thread's nodes share.
// It lasts as long as the node. Do not read or close it.
int verbus_node_fd(struct verbus_node *node);

// Clears that descriptor, and makes it readable once any of `count` handles may be ready. Call it
// before each sleep. Returns 1 if you may sleep, or 0 if you must poll them and call it again.
int verbus_node_arm(struct verbus_node *node, void *const *handles, size_t count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* VERBUS_H */
