"""Maps the two packages to their folders. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# kernels/ is not a package itself: that name belongs to one that transformers imports.
setup(
    packages=find_packages(include=["comex_fast*"]) + find_packages("kernels"),
    package_dir={"comex_fast": "comex_fast", "comex_kernels": "kernels/comex_kernels"},
    package_data={"": ["py.typed", "*.csv", "*.html", "static/*"]},
)
