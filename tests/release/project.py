"""The first release's project."""

from tests.release.releases import FIRST

RECORDED, unpack = FIRST.folder, FIRST.unpack
