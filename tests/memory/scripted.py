"""A mock of a GPU, which CI lacks. It answers with the keys that ``torch.cuda.memory_stats`` documents."""

from zero_ext.memory import allocators

GIB = 2**30


class ScriptedDevice:
    """Stands in for both DeepSpeed's accelerator and ``torch.cuda``. Any call that could wait for a device fails."""

    def __init__(self):
        self.total, self.others = 80 * GIB, 0
        self.allocated, self.pending, self.split, self.reserved = 30 * GIB, 0, 0, 40 * GIB
        self.retries = self.clears = 0
        self.pinned_active = self.pinned_owned = 0

    def memory_stats(self):
        return {
            "allocated_bytes.all.current": self.allocated,
            "active_bytes.all.current": self.allocated + self.pending,
            "inactive_split_bytes.all.current": self.split,
            "reserved_bytes.all.current": self.reserved,
            "num_alloc_retries": self.retries,
        }

    def host_memory_stats(self):
        return {"allocated_bytes.current": self.pinned_owned, "active_bytes.current": self.pinned_active}

    def mem_get_info(self):
        return self.total - self.others - self.reserved, self.total

    def empty_cache(self):
        self.clears += 1
        self.reserved = self.allocated + self.pending + self.split

    def as_allocator(self):
        return allocators.DeviceCache(self, self)

    def install(self):
        """For engines built later in this process, which must be a rank of its own."""
        found = (self.as_allocator(), *(one for one in allocators.present() if one.name == "heap"))
        allocators.present = lambda: found
        return self
