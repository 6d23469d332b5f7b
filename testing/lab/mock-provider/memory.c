/* Memory regions, and the scatter and gather entries that name them. */
#include "mock.h"

#undef ibv_reg_mr

struct region {
	LIST_ENTRY(region) link;
	struct ibv_mr *mr;
	uint64_t start;
	unsigned access;
};

static LIST_HEAD(, region) regions;

static struct region *find_region(struct ibv_mr *mr)
{
	struct region *region;
	LIST_FOREACH(region, &regions, link)
		if (region->mr == mr)
			break;
	return region;
}

static struct ibv_mr *remember(struct ibv_mr *mr, uint64_t start, unsigned access)
{
	LOCK_UNTIL_RETURN;
	/* One of the library's two functions calls the other. */
	if (mr && !find_region(mr)) {
		struct region *region = allocate(sizeof *region);
		*region = (struct region){ .mr = mr, .start = start, .access = access };
		LIST_INSERT_HEAD(&regions, region, link);
	}
	return mr;
}

INTERPOSE struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
	return remember(NEXT(ibv_reg_mr)(pd, address, length, access), (uintptr_t)address, access);
}

INTERPOSE struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
					  uint64_t iova, unsigned access)
{
	return remember(NEXT(ibv_reg_mr_iova2)(pd, address, length, iova, access), iova, access);
}

static int forget(struct ibv_mr *mr)
{
	LOCK_UNTIL_RETURN;
	if (is_region_posted(mr))
		return breach(EBUSY, "memory is deregistered while an unfinished request names it");
	if (has_window(mr))
		return breach(EBUSY, "memory is deregistered while a window is bound to it");
	struct region *region = find_region(mr);
	if (region) {
		LIST_REMOVE(region, link);
		free(region);
	}
	return 0;
}

INTERPOSE int ibv_dereg_mr(struct ibv_mr *mr)
{
	return forget(mr) ?: check_unused(NEXT(ibv_dereg_mr)(mr));
}

bool is_registered(struct ibv_pd *pd, const struct ibv_sge *sge, unsigned access)
{
	LOCK_UNTIL_RETURN;
	struct region *region;
	LIST_FOREACH(region, &regions, link) {
		if (region->mr->pd == pd && region->mr->lkey == sge->lkey)
			return (region->access & access) == access && sge->addr >= region->start &&
			       sge->addr + sge->length <= region->start + region->mr->length;
	}
	return false;
}

int check_entries(struct ibv_pd *pd, const struct ibv_sge *sges, int count, uint32_t count_max,
		  unsigned access)
{
	if ((uint32_t)count > count_max)
		return breach(EINVAL, "a request has more entries than its queue was made for");
	for (const struct ibv_sge *sge = sges; sge < sges + count; sge++) {
		if (!sge->length)
			return breach(EINVAL, "an entry is empty, which adapters read as 2 GiB");
		if (pd && !is_registered(pd, sge, 0))
			return breach(EINVAL, "an entry is not registered in its queue's domain");
		if (pd && access && !is_registered(pd, sge, access))
			return breach(EINVAL, "the device is to write to memory that lacks LOCAL_WRITE");
	}
	return 0;
}

uint64_t total_length(const struct ibv_sge *sges, int count)
{
	uint64_t length = 0;
	for (int index = 0; index < count; index++)
		length += sges[index].length;
	return length;
}
