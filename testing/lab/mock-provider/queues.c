/* The life of RC, UC and UD queue pairs and of plain SRQs. Each gets exactly the size that it asked for. */
#include "mock.h"

#undef ibv_query_port

enum { BUCKETS = 256 };

struct plain_srq {
	LIST_ENTRY(plain_srq) link;
	struct ibv_srq *srq;
	struct work_queue receives;
};

static LIST_HEAD(, plain_qp) qps_by_number[BUCKETS];
static LIST_HEAD(, plain_srq) srqs;
static _Atomic bool has_disconnected;
static _Atomic uint64_t qp_count;

struct plain_qp *find_plain_qp(struct ibv_context *context, uint32_t number)
{
	LOCK_UNTIL_RETURN;
	struct plain_qp *each;
	LIST_FOREACH(each, &qps_by_number[number % BUCKETS], link)
		if (each->qp->qp_num == number && each->qp->context == context)
			break;
	return each;
}

static struct plain_srq *find_srq(struct ibv_srq *srq)
{
	LOCK_UNTIL_RETURN;
	struct plain_srq *each;
	LIST_FOREACH(each, &srqs, link)
		if (each->srq == srq)
			break;
	require(each, "finding an SRQ");
	return each;
}

struct work_queue *find_plain_srq(struct ibv_srq *srq)
{
	return &find_srq(srq)->receives;
}

static void open_queue(struct work_queue *queue, struct ibv_pd *pd, struct ibv_cq *cq, uint32_t depth,
		       uint32_t sge_max)
{
	*queue = (struct work_queue){ .pd = pd, .cq = cq, .depth = depth, .sge_max = sge_max };
	TAILQ_INIT(&queue->works);
}

static int check_size(uint32_t depth, uint32_t sge_max)
{
	if (depth > QUEUE_MAX || sge_max > SGE_MAX)
		return breach(EINVAL, "a queue is larger than the device says that it allows");
	return 0;
}

/* An SRQ's receives count against the CQ of the first queue pair that draws on it. */
static void attach(struct work_queue *shared, struct ibv_cq *cq)
{
	if (!shared->cq && !expect_completions(cq, shared->length))
		shared->cq = cq;
}

struct ibv_qp *create_plain_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	const struct ibv_qp_cap cap = attr->cap;
	if (attr->qp_type == IBV_QPT_RC && has_disconnected && has_fault(pd->context, REFUSE_REDIAL))
		return refuse_null(EIO, "LAB_MOCK has refuse-redial");
	if (qp_count >= limit_of(pd->context, MAX_QPS))
		return refuse_null(ENOMEM, "LAB_MOCK has max-qps");
	if (check_size(cap.max_send_wr, cap.max_send_sge) || check_size(cap.max_recv_wr, cap.max_recv_sge))
		return NULL;
	struct ibv_qp *qp = NEXT(ibv_create_qp)(pd, attr);
	if (!qp)
		return NULL;
	attr->cap = cap;
	qp_count++;

	LOCK_UNTIL_RETURN;
	struct plain_qp *self = allocate(sizeof *self);
	*self = (struct plain_qp){ .qp = qp, .inline_max = cap.max_inline_data };
	open_queue(&self->sends, pd, attr->send_cq, cap.max_send_wr, cap.max_send_sge);
	open_queue(&self->receives, pd, attr->recv_cq, attr->srq ? 0 : cap.max_recv_wr, cap.max_recv_sge);
	self->sends.is_for_sends = true;
	if (attr->srq)
		attach(find_plain_srq(attr->srq), attr->recv_cq);
	LIST_INSERT_HEAD(&qps_by_number[qp->qp_num % BUCKETS], self, link);
	return qp;
}

uint32_t refresh_mtu(struct plain_qp *self)
{
	struct ibv_port_attr port = { 0 };
	if (!NEXT(ibv_query_port)(self->qp->context, self->port, (void *)&port) &&
	    128u << port.active_mtu > self->mtu)
		self->mtu = 128 << port.active_mtu;
	return self->mtu;
}

static int check_attributes(const struct ibv_qp_attr *attr, int mask)
{
	if ((mask & IBV_QP_RETRY_CNT) && attr->retry_cnt == RETRY_FOR_EVER)
		return breach(EINVAL, "a retry count of 7 is endless here, and seven on an adapter");
	if (((mask & IBV_QP_MAX_QP_RD_ATOMIC) && attr->max_rd_atomic > READS_MAX) ||
	    ((mask & IBV_QP_MAX_DEST_RD_ATOMIC) && attr->max_dest_rd_atomic > READS_MAX))
		return breach(EINVAL, "more RDMA READs are asked for than the device says that it allows");
	return 0;
}

int modify_plain_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	int error = check_attributes(attr, mask) ?: NEXT(ibv_modify_qp)(qp, attr, mask);
	if (error)
		return error;

	LOCK_UNTIL_RETURN;
	struct plain_qp *self = find_plain_qp(qp->context, qp->qp_num);
	/* rdma_disconnect asks for SQD on iWARP. */
	if ((mask & IBV_QP_STATE) && (attr->qp_state == IBV_QPS_ERR || attr->qp_state == IBV_QPS_SQD))
		has_disconnected = true;
	if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
		self->reads_max = attr->max_rd_atomic;
	if ((mask & IBV_QP_PORT) && qp->qp_type == IBV_QPT_UD) {
		self->port = attr->port_num;
		refresh_mtu(self);
	}
	if ((mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RESET) {
		erase_requests(&self->sends);
		erase_requests(&self->receives);
	}
	return 0;
}

/* Takes the queue pair out of sight, since looking one up reads memory that destroying it frees. */
static struct plain_qp *hide(struct ibv_qp *qp)
{
	LOCK_UNTIL_RETURN;
	struct plain_qp *self = find_plain_qp(qp->context, qp->qp_num);
	LIST_REMOVE(self, link);
	if (qp->srq)
		find_plain_srq(qp->srq)->may_have_lost_receives = true;
	return self;
}

int destroy_plain_qp(struct ibv_qp *qp)
{
	if (check_acknowledged(qp))
		return errno;
	struct plain_qp *self = hide(qp);
	int error = check_unused(NEXT(ibv_destroy_qp)(qp));

	LOCK_UNTIL_RETURN;
	if (error == EBUSY) {
		LIST_INSERT_HEAD(&qps_by_number[qp->qp_num % BUCKETS], self, link);
		return error;
	}
	erase_requests(&self->sends);
	erase_requests(&self->receives);
	free(self);
	qp_count--;
	return error;
}

INTERPOSE struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	if (has_fault(pd->context, NO_SRQ))
		return refuse_null(EOPNOTSUPP, "LAB_MOCK has no-srq");
	const struct ibv_srq_attr attr = init->attr;
	struct ibv_srq *srq = check_size(attr.max_wr, attr.max_sge) ? NULL : NEXT(ibv_create_srq)(pd, init);
	if (!srq)
		return NULL;
	init->attr = attr;

	LOCK_UNTIL_RETURN;
	struct plain_srq *self = allocate(sizeof *self);
	self->srq = srq;
	open_queue(&self->receives, pd, NULL, attr.max_wr, attr.max_sge);
	self->receives.is_shared = true;
	LIST_INSERT_HEAD(&srqs, self, link);
	return srq;
}

int destroy_plain_srq(struct ibv_srq *srq)
{
	struct plain_srq *self = find_srq(srq);
	int error = check_acknowledged(srq) ?: check_unused(NEXT(ibv_destroy_srq)(srq));
	if (error == EBUSY || error == EDEADLK)
		return error;

	LOCK_UNTIL_RETURN;
	erase_requests(&self->receives);
	LIST_REMOVE(self, link);
	free(self);
	return error;
}

void detach_srqs(struct ibv_cq *cq)
{
	LOCK_UNTIL_RETURN;
	struct plain_srq *each;
	LIST_FOREACH(each, &srqs, link)
		if (each->receives.cq == cq)
			each->receives.cq = NULL;
}
