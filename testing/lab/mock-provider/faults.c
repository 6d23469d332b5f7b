/* Missing features and injected faults, as $LAB_MOCK names them when a device is opened. */
#include "mock.h"

#include <stdio.h>

/* Shorter messages are left alone, so that handshakes and credits pass. */
enum { CORRUPT_FROM_LENGTH = 512 };

static const char *const names[FAULT_COUNT] = {
	[NO_SRQ] = "no-srq",
	[NO_WINDOWS] = "no-windows",
	[REFUSE_BIND] = "refuse-bind",
	[FAIL_BIND] = "fail-bind",
	[REFUSE_JOIN] = "refuse-join",
	[REFUSE_REDIAL] = "refuse-redial",
	[MAX_QPS] = "max-qps",
	[CORRUPT_RC] = "corrupt-rc",
	[CORRUPT_READ] = "corrupt-read",
	[CORRUPT_XRC] = "corrupt-xrc",
	[CORRUPT_UD] = "corrupt-ud",
	[CORRUPT_MULTICAST] = "corrupt-multicast",
};

struct setting {
	LIST_ENTRY(setting) link;
	struct ibv_context *context;
	enum fault fault;
	/* Bytes that are still to pass unharmed, or a limit. */
	uint64_t spared;
};

static LIST_HEAD(, setting) settings;

/* Reads NAME[=BYTES][@DEVICE]. */
static void add_setting(struct ibv_context *context, char *text)
{
	char *bytes = strsep(&text, "@"), *name = strsep(&bytes, "=");
	enum fault fault = 0;
	while (fault < FAULT_COUNT && strcmp(name, names[fault]))
		fault++;
	if (fault == FAULT_COUNT) {
		fprintf(stderr, "mock provider: LAB_MOCK has no switch \"%s\"; its README lists them\n", name);
		abort();
	}
	if (text && strcmp(text, context->device->name))
		return;
	struct setting *setting = allocate(sizeof *setting);
	*setting = (struct setting){
		.context = context, .fault = fault, .spared = bytes ? strtoull(bytes, NULL, 10) : 0
	};
	LIST_INSERT_HEAD(&settings, setting, link);
}

void read_faults(struct ibv_context *context)
{
	char *list = strdup(getenv("LAB_MOCK") ?: ""), *rest;
	require(list, "strdup");
	LOCK_UNTIL_RETURN;
	/* A context that has been closed may have had the same address. */
	for (struct setting *each = LIST_FIRST(&settings), *next; each; each = next) {
		next = LIST_NEXT(each, link);
		if (each->context == context) {
			LIST_REMOVE(each, link);
			free(each);
		}
	}
	for (char *each = strtok_r(list, ",", &rest); each; each = strtok_r(NULL, ",", &rest))
		add_setting(context, each);
	free(list);
}

static struct setting *find_setting(struct ibv_context *context, enum fault fault)
{
	LOCK_UNTIL_RETURN;
	struct setting *each;
	LIST_FOREACH(each, &settings, link)
		if (each->context == context && each->fault == fault)
			break;
	return each;
}

bool has_fault(struct ibv_context *context, enum fault fault)
{
	return find_setting(context, fault);
}

uint64_t limit_of(struct ibv_context *context, enum fault fault)
{
	struct setting *setting = find_setting(context, fault);
	return setting ? setting->spared : UINT64_MAX;
}

void corrupt(struct ibv_context *context, enum fault fault, uint64_t address, uint32_t length)
{
	LOCK_UNTIL_RETURN;
	struct setting *setting = find_setting(context, fault);
	if (!setting)
		return;
	if (setting->spared > length) {
		setting->spared -= length;
		return;
	}
	setting->spared = 0;
	if (length >= CORRUPT_FROM_LENGTH)
		((unsigned char *)(uintptr_t)address)[length / 2] ^= 1;
}

INTERPOSE int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	if (has_fault(qp->context, REFUSE_JOIN))
		return refuse(EPERM, "LAB_MOCK has refuse-join");
	return NEXT(ibv_attach_mcast)(qp, gid, lid);
}
