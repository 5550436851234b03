"""Every public name."""

import lipkern

MODULES = [lipkern, *(getattr(lipkern, name) for name in lipkern.__all__)]
MODULES = [module for module in MODULES if type(module) is type(lipkern)]
NAMES = {
    f"{module.__name__}.{name}".removeprefix("lipkern."): getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if getattr(module, name) not in MODULES
}
