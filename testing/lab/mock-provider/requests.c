/*
 * Requests on RC, UC and UD queue pairs and plain SRQs, from their post to their polled completion.
 *
 * Soft-RoCE gets a handle in place of each `wr_id`. A request that has been erased leaves its handle
 * stale, and its completion is then dropped, as an adapter's driver would have done.
 */
#include "mock.h"

enum { CHAIN_MAX = 64, SAMPLE_BYTES = 32, GRH_BYTES = 40, IPV4_HEADER_BYTES = 20 };

struct work {
	TAILQ_ENTRY(work) link;
	/* Null while it is spare. */
	struct work_queue *queue;
	/* Its place in `works`, below a count of its uses. */
	uint64_t handle;
	uint64_t wr_id;
	/* The first entry, unless the request has none or is inline. */
	struct ibv_sge sge;
	struct ibv_ah *ah;
	/* The key that it invalidates, or else 0. */
	uint32_t invalidates;
	/* Of the bytes that the device is to read, or else 0. */
	uint64_t digest;
	/* A receive that has been given up as lost, or a READ that has been overtaken. */
	bool has_no_slot;
	/* Software iWARP completes a READ when its answer comes, which may be after later sends. */
	bool may_be_overtaken;
};

static struct work **works;
static uint32_t work_count;
static TAILQ_HEAD(, work) spares = TAILQ_HEAD_INITIALIZER(spares);

static struct work *take_spare(void)
{
	struct work *work = TAILQ_FIRST(&spares);
	if (work) {
		TAILQ_REMOVE(&spares, work, link);
		return work;
	}
	if (work_count % 1024 == 0)
		require((works = reallocarray(works, work_count + 1024, sizeof *works)), "realloc");
	work = works[work_count] = allocate(sizeof *work);
	work->handle = work_count++;
	return work;
}

static void give_up_slot(struct work *work)
{
	struct work_queue *queue = work->queue;
	if (work->has_no_slot)
		return;
	work->has_no_slot = true;
	queue->length--;
	if (queue->cq)
		expect_completions(queue->cq, -1);
}

static struct work *enqueue(struct work_queue *queue, uint64_t wr_id)
{
	if (queue->cq && expect_completions(queue->cq, 1))
		return NULL;
	struct work *work = take_spare();
	*work = (struct work){ .queue = queue, .handle = work->handle, .wr_id = wr_id };
	TAILQ_INSERT_TAIL(&queue->works, work, link);
	queue->length++;
	return work;
}

static void dequeue(struct work *work)
{
	give_up_slot(work);
	TAILQ_REMOVE(&work->queue->works, work, link);
	*work = (struct work){ .handle = work->handle + (1ull << 32) };
	TAILQ_INSERT_HEAD(&spares, work, link);
}

static struct work *find_work(uint64_t handle)
{
	struct work *work = (uint32_t)handle < work_count ? works[(uint32_t)handle] : NULL;
	return work && work->queue && work->handle == handle ? work : NULL;
}

void erase_requests(struct work_queue *queue)
{
	while (!TAILQ_EMPTY(&queue->works))
		dequeue(TAILQ_FIRST(&queue->works));
}

/* Forgets a request that Soft-RoCE did not take. */
static void withdraw(uint64_t handle)
{
	LOCK_UNTIL_RETURN;
	struct work *work = find_work(handle);
	if (work)
		dequeue(work);
}

/* Only of the two ends, since emulation is slow. Never 0. */
static uint64_t digest_of(const struct ibv_sge *sge)
{
	const unsigned char *bytes = (void *)(uintptr_t)sge->addr;
	uint64_t digest = 0;
	for (uint32_t index = 0; index < sge->length && index < SAMPLE_BYTES; index++)
		digest = (digest * 31 + bytes[index]) * 31 + bytes[sge->length - 1 - index];
	return digest << 1 | 1;
}

static bool has_entries(const struct ibv_send_wr *wr)
{
	return wr->opcode != IBV_WR_BIND_MW && wr->opcode != IBV_WR_LOCAL_INV;
}

static bool fetches(const struct ibv_send_wr *wr)
{
	return wr->opcode == IBV_WR_RDMA_READ || wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
	       wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

int check_send(const struct ibv_send_wr *wr, struct ibv_pd *pd, const struct ibv_qp_cap *cap,
	       uint32_t pending)
{
	bool is_inline = wr->send_flags & IBV_SEND_INLINE;
	if (pending >= cap->max_send_wr)
		return breach(ENOMEM, "the send queue is full: only a polled completion frees slots");
	if (!has_entries(wr))
		return 0;
	if (is_inline && (fetches(wr) || total_length(wr->sg_list, wr->num_sge) > cap->max_inline_data))
		return breach(ENOMEM, "an inline request is a READ, or is larger than its queue pair allows");
	return check_entries(is_inline ? NULL : pd, wr->sg_list, wr->num_sge, cap->max_send_sge,
			     fetches(wr) ? IBV_ACCESS_LOCAL_WRITE : 0);
}

static int check_datagram(struct plain_qp *self, const struct ibv_send_wr *wr)
{
	uint64_t length = total_length(wr->sg_list, wr->num_sge);
	if (!wr->wr.ud.ah || wr->wr.ud.ah->pd != self->sends.pd)
		return breach(EINVAL, "a datagram's address handle is not of its queue pair's domain");
	if (length > self->mtu && length > refresh_mtu(self))
		return breach(EMSGSIZE, "a datagram is longer than the MTU");
	return 0;
}

static int admit_send(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	LOCK_UNTIL_RETURN;
	struct plain_qp *self = find_plain_qp(qp->context, qp->qp_num);
	struct work_queue *queue = &self->sends;
	struct ibv_qp_cap cap = {
		.max_send_wr = queue->depth, .max_send_sge = queue->sge_max, .max_inline_data = self->inline_max
	};
	/* On iWARP the kernel makes the last state changes, unseen from here. */
	if (qp->state < IBV_QPS_RTS && qp->context->device->transport_type != IBV_TRANSPORT_IWARP)
		return breach(EINVAL, "a send is posted before its queue pair is ready to send");
	if (fetches(wr) && !self->reads_max && qp->state == IBV_QPS_RTS)
		return breach(EINVAL, "an RDMA READ is posted on a connection that allows none");
	if (check_send(wr, queue->pd, &cap, queue->length) ||
	    (qp->qp_type == IBV_QPT_UD && check_datagram(self, wr)))
		return errno;
	if (wr->opcode == IBV_WR_BIND_MW && has_fault(qp->context, REFUSE_BIND))
		return refuse(EINVAL, "LAB_MOCK has refuse-bind");
	if (wr->opcode == IBV_WR_BIND_MW && admit_bind(qp, wr))
		return errno;
	/* Soft-RoCE fails a bind that runs past the end of its region. */
	if (wr->opcode == IBV_WR_BIND_MW && has_fault(qp->context, FAIL_BIND))
		wr->bind_mw.bind_info.length = wr->bind_mw.bind_info.mr->length + 1;
	if (wr->opcode == IBV_WR_LOCAL_INV && check_invalidation(qp, wr->invalidate_rkey))
		return errno;

	struct work *work = enqueue(queue, wr->wr_id);
	if (!work)
		return errno;
	if (has_entries(wr) && wr->num_sge && !(wr->send_flags & IBV_SEND_INLINE)) {
		work->sge = wr->sg_list[0];
		work->digest = fetches(wr) ? 0 : digest_of(&work->sge);
	}
	work->may_be_overtaken = fetches(wr) && qp->context->device->transport_type == IBV_TRANSPORT_IWARP;
	work->invalidates = wr->opcode == IBV_WR_LOCAL_INV ? wr->invalidate_rkey : 0;
	work->ah = qp->qp_type == IBV_QPT_UD ? wr->wr.ud.ah : NULL;
	wr->wr_id = work->handle;
	return 0;
}

int post_plain_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	int error = 0;
	/* In chains, since each of Soft-RoCE's doorbells is a system call. */
	while (wr && !error) {
		struct ibv_send_wr chain[CHAIN_MAX], *given[CHAIN_MAX], *refused = chain;
		int count = 0;
		for (; wr && count < CHAIN_MAX; wr = wr->next, count++) {
			chain[count] = *(given[count] = wr);
			chain[count].next = &chain[count + 1];
			if ((error = admit_send(qp, &chain[count])))
				break;
		}
		if (!count)
			break;
		chain[count - 1].next = NULL;
		int failure = originals.ops.post_send(qp, chain, &refused);
		if (failure) {
			/* When the doorbell fails, Soft-RoCE names no request. */
			refused = refused ?: chain;
			error = failure, wr = given[refused - chain];
			for (; refused; refused = refused->next)
				withdraw(refused->wr_id);
		}
	}
	*bad = wr;
	return error;
}

/* A program on Soft-RoCE has to post again the receives that it loses. Since receives are taken in
 * order, a lost one is the oldest. If that was not lost after all, its completion shows it. */
static void replace_oldest(struct work_queue *queue)
{
	struct work *work = TAILQ_FIRST(&queue->works);
	while (work->has_no_slot)
		work = TAILQ_NEXT(work, link);
	give_up_slot(work);
}

static int admit_receive(struct work_queue *queue, struct ibv_recv_wr *wr)
{
	LOCK_UNTIL_RETURN;
	if (check_entries(queue->pd, wr->sg_list, wr->num_sge, queue->sge_max, IBV_ACCESS_LOCAL_WRITE))
		return errno;
	if (queue->length == queue->depth && queue->may_have_lost_receives)
		replace_oldest(queue);
	if (queue->length == queue->depth)
		return breach(ENOMEM, "a receive is posted to a full queue");
	struct work *work = enqueue(queue, wr->wr_id);
	if (!work)
		return errno;
	if (wr->num_sge)
		work->sge = wr->sg_list[0];
	wr->wr_id = work->handle;
	return 0;
}

static int post_receives(struct work_queue *queue, void *target, struct ibv_recv_wr *wr,
			 struct ibv_recv_wr **bad)
{
	for (; wr; wr = wr->next) {
		struct ibv_recv_wr one = *wr, *refused;
		one.next = NULL;
		int error = admit_receive(queue, &one);
		if (!error && (error = queue->is_shared ? originals.ops.post_srq_recv(target, &one, &refused) :
							  originals.ops.post_recv(target, &one, &refused)))
			withdraw(one.wr_id);
		if (error) {
			*bad = wr;
			return error;
		}
	}
	return 0;
}

int post_plain_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return post_receives(&find_plain_qp(qp->context, qp->qp_num)->receives, qp, wr, bad);
}

int post_plain_srq_receive(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return post_receives(find_plain_srq(srq), srq, wr, bad);
}

void spoil_failure(struct ibv_wc *wc)
{
	if (wc->status != IBV_WC_SUCCESS) {
		struct ibv_wc failed = *wc;
		memset(wc, 0x5a, sizeof *wc);
		wc->wr_id = failed.wr_id, wc->status = failed.status, wc->qp_num = failed.qp_num;
	}
}

/* On RoCE these fields mean nothing, nor do the bytes before an IPv4 header. */
static void spoil_datagram(const struct work *work, struct ibv_wc *wc)
{
	unsigned char *prefix = (void *)(uintptr_t)work->sge.addr;
	wc->slid = 0xc000 | wc->src_qp, wc->sl = 2, wc->dlid_path_bits = 0x5a;
	if (work->sge.length >= GRH_BYTES && prefix[0] >> 4 != 6)
		memset(prefix, ((work->handle + (work->handle >> 32)) & 0x1f) | 0x20, GRH_BYTES - IPV4_HEADER_BYTES);
}

static void corrupt_receive(struct ibv_qp *qp, const struct work *work, uint32_t length)
{
	if (qp->qp_type != IBV_QPT_UD) {
		corrupt(qp->context, CORRUPT_RC, work->sge.addr, length);
	} else if (length > GRH_BYTES) {
		/* The prefix ends with an IPv4 header, and that with the destination. */
		const unsigned char *prefix = (void *)(uintptr_t)work->sge.addr;
		enum fault fault = prefix[GRH_BYTES - 4] >> 4 == 0xe ? CORRUPT_MULTICAST : CORRUPT_UD;
		corrupt(qp->context, fault, work->sge.addr + GRH_BYTES, length - GRH_BYTES);
	}
}

/* A completion also ends the unsignalled sends before it. */
static void finish_sends(struct plain_qp *self, struct work *last, bool succeeded)
{
	struct work_queue *queue = last->queue;
	for (struct work *work = TAILQ_FIRST(&queue->works), *next; work; work = next) {
		next = work == last ? NULL : TAILQ_NEXT(work, link);
		if (work != last && work->may_be_overtaken) {
			give_up_slot(work);
			continue;
		}
		if (succeeded && work->digest && work->digest != digest_of(&work->sge))
			breach(EINVAL, "a send's bytes are changed before its completion is polled");
		if (succeeded && work->invalidates)
			finish_invalidation(self->qp, work->invalidates);
		dequeue(work);
	}
}

bool finish_request(struct ibv_cq *cq, struct ibv_wc *wc)
{
	LOCK_UNTIL_RETURN;
	struct work *work = find_work(wc->wr_id);
	if (!work)
		return false;
	struct plain_qp *self = find_plain_qp(cq->context, wc->qp_num);
	bool succeeded = wc->status == IBV_WC_SUCCESS;
	wc->wr_id = work->wr_id;
	spoil_failure(wc);
	if (work->queue->is_for_sends) {
		if (succeeded && wc->opcode == IBV_WC_RDMA_READ)
			corrupt(cq->context, CORRUPT_READ, work->sge.addr, work->sge.length);
		finish_sends(self, work, succeeded);
		return self;
	}
	if (self && succeeded)
		corrupt_receive(self->qp, work, wc->byte_len);
	if (self && succeeded && self->qp->qp_type == IBV_QPT_UD)
		spoil_datagram(work, wc);
	if (work->has_no_slot)
		breach(EINVAL, "a receive is posted to a full queue");
	dequeue(work);
	return self;
}

bool is_region_posted(const struct ibv_mr *mr)
{
	for (uint32_t index = 0; index < work_count; index++) {
		const struct work *work = works[index];
		if (work->sge.length && work->sge.lkey == mr->lkey && work->queue->pd == mr->pd)
			return true;
	}
	return false;
}

static bool is_handle_posted(const struct ibv_ah *ah)
{
	LOCK_UNTIL_RETURN;
	for (uint32_t index = 0; index < work_count; index++)
		if (works[index]->ah == ah)
			return true;
	return false;
}

INTERPOSE int ibv_destroy_ah(struct ibv_ah *ah)
{
	if (is_handle_posted(ah))
		return breach(EBUSY, "an address handle is destroyed while an unfinished send names it");
	return NEXT(ibv_destroy_ah)(ah);
}
