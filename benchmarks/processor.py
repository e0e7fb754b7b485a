"""The processor's name, since a lead on one CPU need not hold on another."""

import pathlib
import platform
import re


def processor_name() -> str:
    """A virtual machine may hide the product's name, so on Linux its family and model come too."""
    listing = pathlib.Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.MULTILINE))
    if len(facts) < 3:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
