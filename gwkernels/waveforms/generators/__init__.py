"""Waveform sources behind one interface. Each needs the optional extra of its own name."""

from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from gwkernels.waveforms.generators.base import Source
from gwkernels.waveforms.generators.hybrid import EccentricNRSur7dq2
from gwkernels.waveforms.generators.imrphenomt import IMRPhenomTHM, IMRPhenomTPHM
from gwkernels.waveforms.generators.nrhybsur3dq8 import NRHybSur3dq8
from gwkernels.waveforms.generators.nrsur7dq2 import NRSur7dq2
from gwkernels.waveforms.generators.seobnrv5 import SEOBNRv5EHM, SEOBNRv5HM, SEOBNRv5PHM

SOURCES: dict[str, type[Source]] = {
    "nrhybsur3dq8": NRHybSur3dq8,
    "seobnrv5hm": SEOBNRv5HM,
    "imrphenomthm": IMRPhenomTHM,
    "seobnrv5phm": SEOBNRv5PHM,
    "seobnrv5ehm": SEOBNRv5EHM,
    "nrsur7dq2": NRSur7dq2,
    "nrsur7dq2-ehm": EccentricNRSur7dq2,
    "imrphenomtphm": IMRPhenomTPHM,
}


def source_version(name: str) -> str:
    """Return the name and version of the packages behind a source, or say how to install them."""
    return ", ".join(_version(name, kind) for kind in SOURCES[name].parts or [SOURCES[name]])


def _version(name: str, kind: type[Source]) -> str:
    try:
        found = f"{kind.package} {version(kind.package)}"
    except PackageNotFoundError:
        steps = " && ".join([*kind.preparation, f"pip install 'gwkernels[{name}]'"])
        raise ImportError(f"the source {name} needs {kind.package}: {steps}") from None
    for module in kind.helpers:
        if find_spec(module) is None:
            raise ImportError(f"the source {name} needs {module}: pip install lalsuite")
    return found


def make_source(name: str, surrogate_file: Path | None = None) -> Source:
    """Return a source by name. Only the surrogate takes a data file."""
    if name == "nrhybsur3dq8":
        if surrogate_file is None:
            raise ValueError(
                "the source nrhybsur3dq8 needs its data file: pass --surrogate-file or --download"
            )
        return NRHybSur3dq8(surrogate_file)
    if surrogate_file is not None:
        raise ValueError(f"the source {name} takes no data file")
    return SOURCES[name]()
