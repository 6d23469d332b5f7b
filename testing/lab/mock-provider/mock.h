/* Makes Soft-RoCE as strict as an adapter. Loaded with LD_PRELOAD, for tests only; see README.md. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#define INTERPOSE __attribute__((visibility("default")))

enum {
	SGE_MAX = 8,
	QUEUE_MAX = 16384,
	READS_MAX = 16,
	RETRY_FOR_EVER = 7,
};

/* ---- support.c ---- */

/* The library's own function. Nothing here links to it, so other programs do not load it. */
void *next_symbol(const char *name);
#define NEXT(function)                                                         \
	({                                                                     \
		static void *_Atomic found;                                    \
		(__typeof__(&function))(found ?: (found = next_symbol(#function))); \
	})

/* Guards every list and queue here. It is recursive, and never held across a wait. */
extern pthread_mutex_t state_lock;
int take_state_lock(void);
void drop_state_lock(int *);
#define LOCK_UNTIL_RETURN \
	__attribute__((cleanup(drop_state_lock), unused)) int held = take_state_lock()

/* Each prints the reason and sets errno. The first also returns it. */
int refuse(int error, const char *reason);
void *refuse_null(int error, const char *reason);
/* The same for what no correct program does. It fails the test even if the program recovers. */
int breach(int error, const char *rule);
/* Ends the process if the mock provider's own plumbing fails, so that no test blames the product. */
void require(bool condition, const char *what);
void *allocate(size_t bytes);
pthread_t start_thread(void *(*run)(void *), void *argument);

/* ---- device.c ---- */

/* What libibverbs and the provider would have done. */
extern struct originals {
	struct ibv_context_ops ops;
	struct verbs_context extended;
} originals;

/* Passes on the result of destroying something, which must not have been in use. */
int check_unused(int error);

/* ---- faults.c ---- */

enum fault {
	NO_SRQ,
	NO_WINDOWS,
	REFUSE_BIND,
	FAIL_BIND,
	REFUSE_JOIN,
	REFUSE_REDIAL,
	MAX_QPS,
	CORRUPT_RC,
	CORRUPT_READ,
	CORRUPT_XRC,
	CORRUPT_UD,
	CORRUPT_MULTICAST,
	FAULT_COUNT,
};

void read_faults(struct ibv_context *context);
bool has_fault(struct ibv_context *context, enum fault fault);
/* The number after the switch, or the largest if the device does not have it. */
uint64_t limit_of(struct ibv_context *context, enum fault fault);
/* Flips one bit of the bytes that have just arrived, if the device has that fault. */
void corrupt(struct ibv_context *context, enum fault fault, uint64_t address, uint32_t length);

/* ---- memory.c ---- */

bool is_registered(struct ibv_pd *pd, const struct ibv_sge *sge, unsigned access);
/* Checks a request's entries against their limit and, unless `pd` is null, their registrations. */
int check_entries(struct ibv_pd *pd, const struct ibv_sge *sges, int count, uint32_t count_max,
		  unsigned access);
uint64_t total_length(const struct ibv_sge *sges, int count);

/* ---- windows.c: all but the last need the lock ---- */

/* Checks a bind, and changes its region to one with the window's bounds. */
int admit_bind(struct ibv_qp *qp, struct ibv_send_wr *wr);
int check_invalidation(struct ibv_qp *qp, uint32_t key);
void finish_invalidation(struct ibv_qp *qp, uint32_t key);
bool has_window(const struct ibv_mr *mr);
int deallocate_window(struct ibv_mw *mw);

/* ---- completions.c ---- */

void hold_cq(struct ibv_cq *cq);
/* Also erases the completions of `owner` that have not been polled, as mlx4 and mlx5 do. */
void release_cq(struct ibv_cq *cq, const void *owner);
/* Polling the completion stores `release` in `*released`, unless that is null. */
void complete(struct ibv_cq *cq, const void *owner, struct ibv_wc wc, uint64_t *released,
	      uint64_t release);
/* Changes how many completions may yet come to `cq`. Fails if there would be no room for them. */
int expect_completions(struct ibv_cq *cq, int more);
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc);
int arm_cq(struct ibv_cq *cq, int solicited_only);
struct ibv_cq_ex *create_extended_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);

/* ---- events.c ---- */

/* Notes an event that this thread has taken and is yet to acknowledge. */
void hold_event(const void *object);
int check_acknowledged(const void *object);

/* ---- queues.c: RC, UC and UD queue pairs, and plain SRQs ---- */

/* A send queue, a receive queue or an SRQ. A request stays in it until a completion is polled. */
struct work_queue {
	TAILQ_HEAD(, work) works;
	uint32_t length, depth, sge_max;
	struct ibv_pd *pd;
	/* Null for an SRQ that no queue pair has used. */
	struct ibv_cq *cq;
	bool is_for_sends, is_shared;
	/* Soft-RoCE loses a receive of an SRQ when a queue pair fails in the middle of a message. */
	bool may_have_lost_receives;
};

struct plain_qp {
	LIST_ENTRY(plain_qp) link;
	struct ibv_qp *qp;
	struct work_queue sends, receives;
	uint32_t inline_max, mtu;
	uint8_t port, reads_max;
};

struct plain_qp *find_plain_qp(struct ibv_context *context, uint32_t number);
struct work_queue *find_plain_srq(struct ibv_srq *srq);
struct ibv_qp *create_plain_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr);
int modify_plain_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
int destroy_plain_qp(struct ibv_qp *qp);
int destroy_plain_srq(struct ibv_srq *srq);
void detach_srqs(struct ibv_cq *cq);
/* The largest MTU that the queue pair's port has been seen to have, after one more look. */
uint32_t refresh_mtu(struct plain_qp *self);

/* ---- requests.c ---- */

/* The rules that every kind of send queue has. `pending` requests hold a slot each. */
int check_send(const struct ibv_send_wr *wr, struct ibv_pd *pd, const struct ibv_qp_cap *cap,
	       uint32_t pending);
int post_plain_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_plain_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_plain_srq_receive(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
/* Turns Soft-RoCE's completion into an adapter's. Returns false if an adapter would have erased it. */
bool finish_request(struct ibv_cq *cq, struct ibv_wc *wc);
void erase_requests(struct work_queue *queue);
bool is_region_posted(const struct ibv_mr *mr);
/* Leaves rubbish in every field of a failed completion but the three that mean something. */
void spoil_failure(struct ibv_wc *wc);
