"""A stand-in for the NVIDIA library, with the replies and errors that pynvml documents."""

from types import SimpleNamespace

import pynvml

MB = 2**20


def card(name="RTX 2080 Ti", capability=(7, 5), total=11019, used=0, holders=(), **others):
    """`lost` makes every query fail; `errors` maps a query to its error code.

    `slices` are the places in the machine's list of this card's MIG slices, which come last there.
    """
    others = {"slices": [], "is_slice": False} | others
    facts = {"lost": False, "errors": {}, "mode": pynvml.NVML_COMPUTEMODE_DEFAULT} | others
    return SimpleNamespace(
        name=name, capability=capability, total=total, used=used, holders=holders, **facts
    )


def install(cards, setattr=setattr, driver_cuda=13000):
    state = SimpleNamespace(users=0)

    def start():
        state.users += 1

    def shutdown():
        state.users -= 1

    def library_call(answer):
        def call(*arguments):
            if not state.users:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
            return answer(*arguments)

        return call

    def query(name, answer):
        def call(index):
            if code := cards[index].errors.get(name):
                raise pynvml.NVMLError(code)
            return answer(cards[index])

        setattr(pynvml, f"nvmlDeviceGet{name}", library_call(call))

    def handle(index):
        if cards[index].lost:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    def uuid(index):
        return f"{'MIG' if cards[index].is_slice else 'GPU'}-{index}{index}aa-bb"

    def mig_slice(index, place):
        if place >= len(cards[index].slices):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return cards[index].slices[place]

    setattr(pynvml, "nvmlInit", start)
    setattr(pynvml, "nvmlShutdown", library_call(shutdown))
    setattr(pynvml, "nvmlSystemGetCudaDriverVersion", library_call(lambda: driver_cuda))
    setattr(pynvml, "nvmlDeviceGetCount", library_call(lambda: sum(not c.is_slice for c in cards)))
    setattr(pynvml, "nvmlDeviceGetHandleByIndex", library_call(handle))
    setattr(pynvml, "nvmlDeviceGetUUID", library_call(uuid))
    setattr(pynvml, "nvmlDeviceGetHandleByUUID", library_call(lambda text: int(text[4])))
    setattr(pynvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", library_call(lambda _: 0))
    setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", library_call(mig_slice))
    query("MigMode", lambda c: [bool(c.slices)] * 2)
    query("MaxMigDeviceCount", lambda c: 7)
    query("Name", lambda c: c.name)
    query("CudaComputeCapability", lambda c: c.capability)
    query("ComputeMode", lambda c: c.mode)
    query(
        "MemoryInfo",
        lambda c: SimpleNamespace(
            total=c.total * MB, used=c.used * MB, free=(c.total - c.used) * MB
        ),
    )
    query(
        "ComputeRunningProcesses",
        lambda c: [SimpleNamespace(pid=pid, usedGpuMemory=mb and mb * MB) for pid, mb in c.holders],
    )
