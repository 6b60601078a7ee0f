"""Everything that affects the numbers a network computes, for use in cache and checkpoint keys."""

from weakref import WeakKeyDictionary

import torch

from qforge.engine.network import Network
from qforge.engine.ops import kernel_for
from qforge.frontend.storage import pack_model
from qforge.reuse.fingerprint import fingerprint
from qforge.reuse.software import code_of

_models = WeakKeyDictionary[Network, str]()  # a network's model never changes


class NetworkIdentity:
    """The hash is computed only when a store asks for it."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @property
    def identity(self) -> object:
        network = self._network
        kernels = code_of([kernel_for(node) for node in network.nodes])
        if network not in _models:
            _models[network] = fingerprint(pack_model(network.model))
        return _models[network], kernels, network.batch_size, _arithmetic(network.device)


def _arithmetic(device: torch.device) -> object:
    """Each of these changes the order in which floats are summed."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), torch.version.cuda, torch.backends.cudnn.version()
    return torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
