// UCX's active messages, gets and puts, behind the few calls that ucx.rs needs. UCP's parameters are large
// structures with field masks, which are safest left to its own header.

#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

enum { DEPTH_MAX = 256, WAITING_MAX = 2 * DEPTH_MAX, MESSAGE_ID = 1 };

typedef void (*handler_t)(void *state, const void *bytes, size_t len);

// A process has one link.
static struct {
  ucp_context_h context;
  ucp_worker_h worker;
  ucp_ep_h endpoint;
  // `depth` buffers to send from and one to fetch into, `stride` bytes each.
  ucp_mem_h memory;
  char *buffers;
  size_t stride, depth, next;
  void *sends[DEPTH_MAX];
  // Large messages that have been announced. They are fetched one at a time, which keeps their order.
  struct {
    void *descriptor;
    size_t len;
  } waiting[WAITING_MAX];
  size_t announced, fetched;
  void *fetch;
  ucp_rkey_h remote_key;
  handler_t handler;
  void *state;
} ucx;

static void must(ucs_status_t status, const char *what) {
  if (status == UCS_OK) return;
  fprintf(stderr, "UCX cannot %s: %s\n", what, ucs_status_string(status));
  exit(1);
}

static void *started(ucs_status_ptr_t request, const char *what) {
  if (UCS_PTR_IS_ERR(request)) must(UCS_PTR_STATUS(request), what);
  return request;
}

static int has_ended(void **request) {
  if (*request == NULL) return 1;
  ucs_status_t status = ucp_request_check_status(*request);
  if (status == UCS_INPROGRESS) return 0;
  must(status, "finish a transfer");
  ucp_request_free(*request);
  *request = NULL;
  return 1;
}

static ucs_status_t on_message(void *unused, const void *header, size_t header_len, void *data, size_t len,
                               const ucp_am_recv_param_t *param) {
  (void)unused, (void)header, (void)header_len;
  if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
    ucx.handler(ucx.state, data, len);
    return UCS_OK;
  }
  if (len > ucx.stride || ucx.announced - ucx.fetched == WAITING_MAX) must(UCS_ERR_EXCEEDS_LIMIT, "keep a message");
  size_t place = ucx.announced++ % WAITING_MAX;
  ucx.waiting[place].descriptor = data;
  ucx.waiting[place].len = len;
  return UCS_INPROGRESS;
}

// Returns this worker's address, and its length in `address_len`. `buffers` are the caller's own, or NULL.
const void *link_open(const char *transports, size_t size, size_t depth, void *buffers, int is_one_sided,
                      size_t *address_len) {
  ucp_config_t *config;
  must(ucp_config_read(NULL, NULL, &config), "read its settings");
  must(ucp_config_modify(config, "TLS", transports), "choose transports");
  ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                         .features = UCP_FEATURE_AM | (is_one_sided ? UCP_FEATURE_RMA : 0)};
  must(ucp_init(&params, config, &ucx.context), "start");
  ucp_config_release(config);

  ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
  must(ucp_worker_create(ucx.context, &worker, &ucx.worker), "make a worker");
  ucp_am_handler_param_t handler = {
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
      .id = MESSAGE_ID,
      .cb = on_message,
      .flags = UCP_AM_FLAG_WHOLE_MSG};
  must(ucp_worker_set_am_recv_handler(ucx.worker, &handler), "set a handler");

  // Memory that UCX allocates is registered already, and a process on this host can map it.
  ucx.stride = size;
  ucx.depth = depth < DEPTH_MAX ? depth : DEPTH_MAX;
  ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                            UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                              .address = buffers,
                              .length = (ucx.depth + 1) * ucx.stride,
                              .flags = buffers ? 0 : UCP_MEM_MAP_ALLOCATE};
  must(ucp_mem_map(ucx.context, &map, &ucx.memory), "register buffers");
  ucp_mem_attr_t memory = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
  must(ucp_mem_query(ucx.memory, &memory), "find its buffers");
  ucx.buffers = buffers ? buffers : memory.address;

  ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  must(ucp_worker_query(ucx.worker, &own), "find its address");
  *address_len = own.address_length;
  return own.address;
}

void link_connect(const void *address) {
  ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
  must(ucp_ep_create(ucx.worker, &params, &ucx.endpoint), "connect");
}

// Returns the key to the buffers, and its length in `key_len`.
const void *link_key(size_t *key_len) {
  void *key;
  must(ucp_rkey_pack(ucx.context, ucx.memory, &key, key_len), "pack a key");
  return key;
}

void link_take_key(const void *key) { must(ucp_ep_rkey_unpack(ucx.endpoint, key, &ucx.remote_key), "unpack a key"); }

void link_progress(void) { ucp_worker_progress(ucx.worker); }

static void await(void *request) {
  while (!has_ended(&request)) link_progress();
}

// Moves `len` bytes between the last buffer and `address` at the other end, and waits for that.
void link_transfer(int is_put, uint64_t address, size_t len) {
  ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = ucx.memory}, plain = {0};
  char *bytes = ucx.buffers + ucx.depth * ucx.stride;
  if (is_put) {
    await(started(ucp_put_nbx(ucx.endpoint, bytes, len, address, ucx.remote_key, &param), "put"));
    await(started(ucp_ep_flush_nbx(ucx.endpoint, &plain), "flush"));
  } else {
    await(started(ucp_get_nbx(ucx.endpoint, bytes, len, address, ucx.remote_key, &param), "get"));
  }
}

// Returns the next buffer to send from, or NULL while its last send has not ended.
void *link_claim(void) {
  return has_ended(&ucx.sends[ucx.next]) ? ucx.buffers + ucx.next * ucx.stride : NULL;
}

void link_send(size_t len) {
  ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = ucx.memory};
  const char *bytes = ucx.buffers + ucx.next * ucx.stride;
  void *request = started(ucp_am_send_nbx(ucx.endpoint, MESSAGE_ID, NULL, 0, bytes, len, &param), "send");
  // A send that ended at once leaves its buffer free, and warm.
  if (request == NULL) return;
  ucx.sends[ucx.next] = request;
  if (++ucx.next == ucx.depth) ucx.next = 0;
}

// Drives the sends until all have ended.
void link_finish(void) {
  for (size_t place = 0; place < ucx.depth; place++)
    while (!has_ended(&ucx.sends[place])) ucp_worker_progress(ucx.worker);
}

void link_poll(handler_t handler, void *state) {
  ucx.handler = handler;
  ucx.state = state;
  ucp_worker_progress(ucx.worker);
  if (ucx.fetched == ucx.announced) return;

  size_t place = ucx.fetched % WAITING_MAX, len = ucx.waiting[place].len;
  char *bytes = ucx.buffers + ucx.depth * ucx.stride;
  if (ucx.fetch == NULL) {
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = ucx.memory};
    ucx.fetch = started(ucp_am_recv_data_nbx(ucx.worker, ucx.waiting[place].descriptor, bytes, len, &param), "fetch");
  }
  if (has_ended(&ucx.fetch)) {
    ucx.fetched++;
    handler(state, bytes, len);
  }
}
