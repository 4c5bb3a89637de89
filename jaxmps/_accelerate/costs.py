from .._plan.device import Device


def why_slower(site, device):
    return None


def placed(site, device):
    return site
