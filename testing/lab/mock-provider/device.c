/* Hooks into each opened device. It has XRC only if the library was built with HAS_XRC=1. */
#include "xrc/xrc.h"

#include <sys/param.h>

struct originals originals;

int check_unused(int error)
{
	return error == EBUSY ? breach(EBUSY, "something is destroyed while it is in use") : error;
}

INTERPOSE int ibv_dealloc_pd(struct ibv_pd *pd)
{
	return check_unused(has_xrc_srq(pd) ? EBUSY : NEXT(ibv_dealloc_pd)(pd));
}

static void claim_an_adapters_limits(struct ibv_context *context, struct ibv_device_attr *attr)
{
	attr->max_qp_wr = attr->max_srq_wr = QUEUE_MAX;
	attr->max_sge = attr->max_srq_sge = MIN(attr->max_sge, SGE_MAX);
	attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = READS_MAX;
	/* cxgb4 does this too: it has no SRQs, yet reports how deep one may be. */
	if (has_fault(context, NO_SRQ))
		attr->max_srq = 0;
	else if (HAS_XRC)
		attr->device_cap_flags |= IBV_DEVICE_XRC;
	if (has_fault(context, NO_WINDOWS))
		attr->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
}

INTERPOSE int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	int error = NEXT(ibv_query_device)(context, attr);
	if (!error)
		claim_an_adapters_limits(context, attr);
	return error;
}

static int query_extended(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			  struct ibv_device_attr_ex *attr, size_t size)
{
	int error = originals.extended.query_device_ex(context, input, attr, size);
	if (!error)
		claim_an_adapters_limits(context, &attr->orig_attr);
	return error;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
	(void)context, (void)attr;
	return refuse_null(EOPNOTSUPP, "the mock provider has no ibv_open_qp, though adapters do");
}

static struct ibv_mw *refuse_window(struct ibv_pd *pd, enum ibv_mw_type type)
{
	(void)pd, (void)type;
	return refuse_null(EOPNOTSUPP, "LAB_MOCK has no-windows");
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
	read_faults(context);
	if (has_fault(context, NO_WINDOWS))
		context->ops.alloc_mw = refuse_window;
	context->ops.dealloc_mw = deallocate_window;
	context->ops.poll_cq = poll_cq;
	context->ops.req_notify_cq = arm_cq;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_receive;
	context->ops.post_srq_recv = post_srq_receive;
	extended->query_device_ex = query_extended;
	if (extended->create_cq_ex)
		extended->create_cq_ex = create_extended_cq;
	extended->create_qp_ex = create_extended_qp;
	if (!HAS_XRC)
		return context;
	extended->open_xrcd = open_domain;
	extended->close_xrcd = close_domain;
	extended->create_srq_ex = create_srq;
	extended->get_srq_num = srq_number;
	extended->open_qp = open_qp;
	return context;
}
