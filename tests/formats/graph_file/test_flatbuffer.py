"""The shared FlatBuffer reader and writer, against flatc and against damage."""

import json
import math
import random
import shutil
import subprocess

import numpy as np
import pytest

import xgraph as xg
from xgraph.formats import flatbuffer as fb
from xgraph.formats.flatbuffer.schema import SCHEMAS, parse_schema

SOURCE = """
namespace zoo;
enum Color : short { red = -1, green, blue = 7 }
struct Extent { tag: ubyte; offset: ulong; size: ushort; }
table Cat { lives: int = 9; }
table Dog { name: string (required); }
union Pet { Cat, Puppy: Dog, Wolf: Dog }
table Blob { old: int (id: 1, deprecated); data: [ubyte] (id: 2, force_align: 32); n: int (id: 0); }
table Home {
  pet: Pet; color: Color = blue; colors: [Color]; weight: float = 0.1; zero: double;
  tame: bool = true;
  maybe: int = null; extent: Extent; extents: [Extent]; names: [string]; sizes: [long];
  blobs: [Blob]; rooms: [Home];
}
file_identifier "HOME";
root_type Home;
"""
SCHEMA = parse_schema(SOURCE)
EXTENT = {"tag": 1, "offset": 1 << 60, "size": 3}
COMMON = {
    "color": "red",
    "colors": ["blue", "green"],
    "weight": 2.5,
    "tame": False,
    "maybe": 0,
    "extent": EXTENT,
    "extents": [EXTENT, EXTENT],
    "names": ["a", "\u00e9", "a"],
    "sizes": [-1, 1 << 40],
    "blobs": [{"data": [1, 2, 3], "n": 4}],
    "rooms": [{}],
}
HOME = {"pet": ("Wolf", {"name": "Rex"}), **COMMON}
AS_JSON = {"pet_type": "Wolf", "pet": {"name": "Rex"}, **COMMON}

needs_flatc = pytest.mark.skipif(not shutil.which("flatc"), reason="flatc is not installed")


@needs_flatc
def test_flatc_decodes_what_we_write(tmp_path):
    (tmp_path / "zoo.fbs").write_text(SOURCE)
    (tmp_path / "home.bin").write_bytes(fb.write(SCHEMA, HOME))
    command = ["flatc", "--json", "--strict-json", "zoo.fbs", "--", "home.bin"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "home.json").read_text()) == AS_JSON


@needs_flatc
def test_we_decode_what_flatc_writes(tmp_path):
    (tmp_path / "zoo.fbs").write_text(SOURCE)
    (tmp_path / "home.json").write_text(json.dumps(AS_JSON))
    subprocess.run(["flatc", "--binary", "zoo.fbs", "home.json"], cwd=tmp_path, check=True)
    home = fb.read(SCHEMA, (tmp_path / "home.bin").read_bytes())
    assert home == fb.read(SCHEMA, fb.write(SCHEMA, HOME))
    assert (home.pet.kind, home.pet.value.name, home.color) == ("Wolf", "Rex", "red")
    assert (home.extents[1].offset, home.sizes, home.maybe) == (1 << 60, (-1, 1 << 40), 0)


@needs_flatc
@pytest.mark.parametrize("path", sorted(SCHEMAS.glob("*.fbs")), ids=lambda path: path.name)
def test_flatc_accepts_every_schema(path, tmp_path):
    subprocess.run(["flatc", "--binary", "--schema", "-o", tmp_path, path], check=True)
    assert (tmp_path / f"{path.stem}.bfbs").stat().st_size


def test_absent_fields_read_as_their_defaults():
    home = fb.read(SCHEMA, fb.write(SCHEMA, {}))
    assert (home.color, home.weight, home.tame) == ("blue", float(np.float32(0.1)), True)
    assert (home.pet, home.maybe, home.extent, home.names) == (None, None, None, ())


def test_what_is_read_can_be_written():
    home = fb.read(SCHEMA, fb.write(SCHEMA, {**HOME, "zero": -0.0}))
    again = fb.read(SCHEMA, fb.write(SCHEMA, home))
    assert again == home
    assert math.copysign(1, again.zero) == -1


def test_bytes_are_aligned_views():
    data = fb.write(SCHEMA, {"blobs": [{"data": np.arange(3, dtype=np.int32)}]})
    view = fb.read(SCHEMA, data).blobs[0].data
    start = np.frombuffer(view, np.uint8).ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
    assert view.obj is data
    assert start % 32 == 0
    assert np.frombuffer(view, np.int32).tolist() == [0, 1, 2]


def test_unknown_enum_values_and_members_read_as_numbers():
    older = parse_schema(SOURCE.replace(", Wolf: Dog", "").replace("red = -1, green", "green"))
    home = fb.read(older, fb.write(SCHEMA, HOME))
    assert (home.pet, home.color) == ((3, None), -1)


def test_a_number_that_does_not_fit_names_its_field():
    with pytest.raises(xg.Error, match=r"Cat\.lives cannot hold"):
        fb.write(SCHEMA, {"pet": ("Cat", {"lives": 1 << 31})})


def test_a_missing_required_field_is_named():
    with pytest.raises(xg.Error, match=r"Home\.pet: the required field name"):
        fb.read(SCHEMA, fb.write(SCHEMA, {"pet": ("Puppy", {})}))


@pytest.mark.parametrize(("copies", "depth", "cause"), [(2, 50, "shared"), (1, 100, "nest")])
def test_work_is_bounded(copies, depth, cause):
    home = {}
    for _ in range(depth):
        home = {"rooms": [home] * copies}
    with pytest.raises(xg.Error, match=cause):
        fb.read(SCHEMA, fb.write(SCHEMA, home))


def test_damage_gives_a_table_or_an_error():
    data, rng, refused = fb.write(SCHEMA, HOME), random.Random(0), 0
    for _ in range(3000):
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(len(damaged))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            fb.read(SCHEMA, damaged)
        except xg.Error:
            refused += 1
    assert 1000 < refused < 3000
