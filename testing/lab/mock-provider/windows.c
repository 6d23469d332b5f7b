/*
 * Type 2 memory windows.
 *
 * Soft-RoCE checks a window's queue pair, direction and key, but takes its region's bounds for its
 * own. So each is bound to a region that is registered here, and holds its bytes and no others.
 */
#include "mock.h"

/* From the post of its bind until its invalidation is polled, or it is deallocated. */
struct window {
	LIST_ENTRY(window) link;
	struct ibv_mw *mw;
	struct ibv_qp *qp;
	uint32_t key;
	/* The region that the program named, and the one in its place, if any. */
	struct ibv_mr *named, *exact;
};

static LIST_HEAD(, window) windows;

static struct window *find_window(const struct ibv_mw *mw)
{
	struct window *each;
	LIST_FOREACH(each, &windows, link)
		if (each->mw == mw)
			break;
	return each;
}

static struct window *find_key(const struct ibv_qp *qp, uint32_t key)
{
	struct window *each;
	LIST_FOREACH(each, &windows, link)
		if (each->qp == qp && each->key == key)
			break;
	return each;
}

static void forget_window(struct window *window)
{
	if (!window)
		return;
	LIST_REMOVE(window, link);
	if (window->exact)
		ibv_dereg_mr(window->exact);
	free(window);
}

int admit_bind(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;
	struct ibv_sge range = { .addr = info->addr, .length = info->length, .lkey = info->mr->lkey };
	bool writes = info->mw_access_flags & IBV_ACCESS_REMOTE_WRITE;
	unsigned access = IBV_ACCESS_MW_BIND | (writes ? IBV_ACCESS_LOCAL_WRITE : 0);
	if (find_window(wr->bind_mw.mw))
		return breach(EINVAL, "a window is bound before its invalidation is polled");
	if (!is_registered(qp->pd, &range, access))
		return breach(EINVAL, "a window is bound outside its region, or with more rights than that gives");

	struct window *window = allocate(sizeof *window);
	*window = (struct window){ .mw = wr->bind_mw.mw, .qp = qp, .key = wr->bind_mw.rkey, .named = info->mr };
	LIST_INSERT_HEAD(&windows, window, link);
	/* Past the locked-memory limit this fails, and the region's bounds have to do. */
	if (info->length < info->mr->length)
		window->exact = (ibv_reg_mr)(qp->pd, (void *)(uintptr_t)info->addr, info->length, access);
	info->mr = window->exact ?: info->mr;
	return 0;
}

int check_invalidation(struct ibv_qp *qp, uint32_t key)
{
	return find_key(qp, key) ? 0 : breach(EINVAL, "a key is invalidated that is no window of its queue pair");
}

void finish_invalidation(struct ibv_qp *qp, uint32_t key)
{
	forget_window(find_key(qp, key));
}

bool has_window(const struct ibv_mr *mr)
{
	struct window *each;
	LIST_FOREACH(each, &windows, link)
		if (each->named == mr)
			return true;
	return false;
}

int deallocate_window(struct ibv_mw *mw)
{
	LOCK_UNTIL_RETURN;
	struct window *window = find_window(mw);
	int error = originals.ops.dealloc_mw(mw);
	if (!error)
		forget_window(window);
	return error;
}
