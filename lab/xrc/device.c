/* Hooks into each opened device, and tracks memory regions so that receive buffers can be checked. */
#include "stand_in.h"

#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>

#undef ibv_reg_mr

struct originals originals;
pthread_mutex_t state_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

int take_state_lock(void)
{
	return pthread_mutex_lock(&state_lock);
}

void drop_state_lock(int *unused)
{
	(void)unused;
	pthread_mutex_unlock(&state_lock);
}

void *next_symbol(const char *name)
{
	/* Several functions also exist at version 1.0, with other layouts. */
	void *symbol = dlvsym(RTLD_NEXT, name, "IBVERBS_1.1");
	if (!symbol)
		symbol = dlsym(RTLD_NEXT, name);
	require(symbol, name);
	return symbol;
}

int refuse(int error, const char *reason)
{
	fprintf(stderr, "xrc stand-in: refused: %s\n", reason);
	return errno = error;
}

void *refuse_null(int error, const char *reason)
{
	refuse(error, reason);
	return NULL;
}

void require(bool condition, const char *what)
{
	if (!condition) {
		fprintf(stderr, "xrc stand-in: broke down at: %s: %m\n", what);
		abort();
	}
}

void *allocate(size_t bytes)
{
	void *memory = calloc(1, bytes);
	require(memory, "calloc");
	return memory;
}

pthread_t start_thread(void *(*run)(void *), void *argument)
{
	sigset_t all, before;
	pthread_t thread;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	require(!pthread_create(&thread, NULL, run, argument), "pthread_create");
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	/* An adapter does not wait for a spinning application's time slice to end. */
	pthread_setschedparam(thread, SCHED_FIFO, &(struct sched_param){ .sched_priority = 1 });
	return thread;
}

struct region {
	LIST_ENTRY(region) link;
	struct ibv_mr *mr;
};

static LIST_HEAD(, region) writable_regions;

static struct region *find_region(struct ibv_mr *mr)
{
	struct region *region;
	LIST_FOREACH(region, &writable_regions, link)
		if (region->mr == mr)
			break;
	return region;
}

static struct ibv_mr *remember(struct ibv_mr *mr, unsigned access)
{
	LOCK_UNTIL_RETURN;
	if (mr && (access & IBV_ACCESS_LOCAL_WRITE) && !find_region(mr)) {
		struct region *region = allocate(sizeof *region);
		region->mr = mr;
		LIST_INSERT_HEAD(&writable_regions, region, link);
	}
	return mr;
}

bool is_writable(struct ibv_pd *pd, const struct ibv_sge *sge)
{
	struct region *region;
	LIST_FOREACH(region, &writable_regions, link) {
		const struct ibv_mr *mr = region->mr;
		if (mr->pd == pd && mr->lkey == sge->lkey)
			return sge->addr >= (uintptr_t)mr->addr &&
			       sge->addr + sge->length <= (uintptr_t)mr->addr + mr->length;
	}
	return false;
}

INTERPOSE struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
	return remember(NEXT(ibv_reg_mr)(pd, address, length, access), access);
}

INTERPOSE struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
					  uint64_t iova, unsigned access)
{
	return remember(NEXT(ibv_reg_mr_iova2)(pd, address, length, iova, access), access);
}

static void forget(struct ibv_mr *mr)
{
	LOCK_UNTIL_RETURN;
	struct region *region = find_region(mr);
	if (region) {
		LIST_REMOVE(region, link);
		free(region);
	}
}

INTERPOSE int ibv_dereg_mr(struct ibv_mr *mr)
{
	forget(mr);
	return NEXT(ibv_dereg_mr)(mr);
}

INTERPOSE int ibv_dealloc_pd(struct ibv_pd *pd)
{
	if (has_xrc_srq(pd))
		return refuse(EBUSY, "an XRC SRQ still uses this protection domain");
	return NEXT(ibv_dealloc_pd)(pd);
}

INTERPOSE int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	int error = NEXT(ibv_query_device)(context, attr);
	if (!error)
		attr->device_cap_flags |= IBV_DEVICE_XRC;
	return error;
}

static int query_extended(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			  struct ibv_device_attr_ex *attr, size_t size)
{
	int error = originals.extended.query_device_ex(context, input, attr, size);
	if (!error)
		attr->orig_attr.device_cap_flags |= IBV_DEVICE_XRC;
	return error;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
	(void)context, (void)attr;
	return refuse_null(EOPNOTSUPP, "the stand-in has no ibv_open_qp, though adapters do");
}

INTERPOSE struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = NEXT(ibv_open_device)(device);
	if (!context)
		return NULL;
	struct verbs_context *extended = verbs_get_ctx(context);
	require(extended && extended->sz >= sizeof *extended, "finding the extended verbs");

	LOCK_UNTIL_RETURN;
	if (!originals.ops.poll_cq)
		originals = (struct originals){ context->ops, *extended };
	require(originals.ops.poll_cq == context->ops.poll_cq, "devices of a second provider");
	context->ops.poll_cq = poll_cq;
	context->ops.req_notify_cq = arm_cq;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_receive;
	context->ops.post_srq_recv = post_srq_receive;
	extended->query_device_ex = query_extended;
	extended->create_cq_ex = create_extended_cq;
	extended->open_xrcd = open_domain;
	extended->close_xrcd = close_domain;
	extended->create_srq_ex = create_srq;
	extended->get_srq_num = srq_number;
	extended->create_qp_ex = create_extended_qp;
	extended->open_qp = open_qp;
	return context;
}
