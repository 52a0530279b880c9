"""Any data set, written in any layout, reads back the same; a bad file names its fault."""

import itertools
import os
import re
import struct
import zipfile

import numpy as np
import pytest
import scipy.io
from readers import array_files, csv_tables
from readers.layouts import Functions, read, sensor_order

from deeponet_attention import unit_grid

SEEDS = range(12)


def random_functions(seed, shared=None):
    rng = np.random.default_rng(seed)
    n, m, count = rng.permutation(np.arange(4, 12))[:3]
    d, d_s, c_a, c_u = rng.integers(1, 4, size=4)
    shared = rng.random() < 0.5 if shared is None else shared
    shapes = (n, m, c_a), (count, d) if shared else (n, count, d), (n, count, c_u), (m, d_s)
    return Functions(*(rng.normal(size=shape) * 10.0 ** rng.integers(-6, 6) for shape in shapes))


def lean(x):
    return x[..., 0] if x.shape[-1] == 1 else x


def pair(first, second):
    both = np.empty(2, object)
    both[0], both[1] = first, second
    return both


def rows(f):
    """A row for each point, with the functions interleaved."""
    n, count = f.values.shape[:2]
    i, j = np.tile(np.arange(n), count), np.repeat(np.arange(count), n)
    return lean(f.inputs[i]), f.points[j] if f.points.ndim == 2 else f.points[i, j], f.values[i, j]


def save(folder, suffix, **arrays):
    path = folder / f"data{suffix}"
    scipy.io.savemat(path, arrays) if suffix == ".mat" else np.savez(path, **arrays)
    return path


def assert_same(found, wanted, fields=4):
    for one, other in zip(found[:fields], wanted[:fields], strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def named(keys, arrays):
    return dict(zip(keys.split(), arrays, strict=True))


WRITERS = {
    "plain": lambda f: named("inputs points values", f[:3]),
    "plain, lean": lambda f: named("inputs points values", map(lean, f[:3])),
    "deepxde": lambda f: {"X": pair(lean(f.inputs), f.points), "y": lean(f.values)},
    "deepxde, rows": lambda f: {"X": pair(*rows(f)[:2]), "y": rows(f)[2]},
    "lu": lambda f: named("X_train0 X_train1 y_train", (lean(f.inputs), f.points, lean(f.values))),
    "lu, rows, test keys only": lambda f: named("X_test0 X_test1 y_test", rows(f)),
    "triples": lambda f: named("u_train y_train s_train", rows(f)),
}


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
@pytest.mark.parametrize("layout", WRITERS)
def test_scattered_layouts_read_back(layout, suffix, tmp_path):
    for seed in SEEDS:
        f = random_functions(seed)
        path = save(tmp_path, suffix, **WRITERS[layout](f), sensors=lean(f.sensors), note={"a": 1})
        (found,) = read(path)
        assert_same(found, f)


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_gridded_layouts_read_back(suffix, tmp_path):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        u = rng.normal(size=(5, 9, 9 if seed % 2 else 12))  # (N, x, t), square or not
        wanted = Functions(u[:, :, :1], unit_grid(*u.shape[1:]), u.reshape(5, -1, 1))
        for output in u.swapaxes(1, 2), u:
            assert_same(read(save(tmp_path, suffix, input=u[:, :, 0], output=output))[0], wanted, 3)

        a, u = (rng.normal(size=(5, *rng.integers(9, 12, rng.integers(1, 4)))) for _ in "au")
        flat = a.reshape(5, -1, 1), unit_grid(*u.shape[1:]), u.reshape(5, -1, 1)
        assert_same(read(save(tmp_path, suffix, a=a, u=u))[0], (*flat, unit_grid(*a.shape[1:])))


def test_a_test_set_in_the_file_stays_apart(tmp_path):
    f = random_functions(0, shared=True)
    g = f._replace(inputs=f.inputs[:2] + 1, values=f.values[:2] - 1)
    for arrays in (
        named("inputs points values test_inputs test_values", (*f[:3], g.inputs, g.values)),
        named("X_train0 X_train1 y_train X_test0 X_test1 y_test", f[:3] + g[:3]),
        named("u_train y_train s_train u_test y_test s_test", rows(f) + rows(g)),
    ):
        train, test = read(save(tmp_path, ".npz", **arrays))
        assert_same(train, f, 3)
        assert_same(test, g, 3)


def test_several_readings_are_named_and_the_flag_chooses(tmp_path):
    x = np.random.default_rng(0).normal(size=(6, 6, 6))
    for arrays, names, shape in [
        (
            named("X_train0 X_train1 y_train", (x[0], x[1, :, :1], x[2])),
            "lu-aligned lu-rows",
            (6, 1, 6),
        ),
        ({"input": x[0], "output": x}, "burgers-tx burgers-xt", (6, 36, 1)),
        ({"a": x[0], "u": x}, "fno fno-output-channels fno-channels-first", (6, 6, 6)),
        (
            {"inputs": x, "points": x[0, 0], "values": x, "a": x[0], "u": x[1]},
            "plain fno",
            (6, 6, 1),
        ),
    ]:
        path, (first, second, *rest) = save(tmp_path, ".npz", **arrays), names.split()
        with pytest.raises(ValueError, match=" or --layout ".join([first, second, *rest]) + "$"):
            read(path)
        assert read(path, second)[0].values.shape == shape


def write_tables(folder, f, style=lambda lines: "\n".join(lines).encode()):
    for name, positions, data in ("input", f.sensors, f.inputs), ("value", f.points, f.values):
        positions = np.broadcast_to(positions, (len(data), *positions.shape[-2:]))
        header = ["function", *"xyz"[: positions.shape[2]], "remark"]
        lines = [",".join(header + [f"{name}{c}" for c in range(data.shape[2])])]
        for i, j in np.ndindex(data.shape[:2]):
            j = j if name == "value" else (i + j) % data.shape[1]  # sensors in any order
            cells = [f"run {i}", *positions[i, j], "café", *data[i, j]]
            lines.append(",".join(map(str, cells)))
        (folder / f"{name}s.csv").write_bytes(style(lines))


STYLES = {
    "clean": lambda lines: "\n".join(lines).encode(),
    "decimal commas": lambda lines: (
        "\r\n".join(lines).translate({44: ";", 46: ","}).encode("cp1252")
    ),
    "byte-order mark": lambda lines: "\n".join(lines).encode("utf-8-sig"),
    "tabs in UTF-16": lambda lines: "\n".join(lines).replace(",", "\t").encode("utf-16"),
    "no-break spaces": lambda lines: "\n".join(lines).replace("run ", "run\xa0", 1).encode(),
    "title": lambda lines: "\n".join(["Inputs, by function; v2", "", *lines]).encode(),
    "empty rows": lambda lines: "\n\n,,,\n".join([*lines, ""]).encode(),
    "capitals and spaces": lambda lines: "\n".join(lines).upper().replace(",", " , ").encode(),
}


@pytest.mark.parametrize("style", STYLES)
def test_csv_tables_read_back_however_they_are_saved(style, tmp_path):
    for seed in SEEDS:
        write_tables(tmp_path, random_functions(seed), STYLES[style])
        assert_same(read(tmp_path)[0], random_functions(seed))


@pytest.mark.parametrize(
    "table, cause",
    [
        ("", "is empty"),
        ("function,x,input\n", "no rows"),
        ("a,b\n1,2\n", "no header .* 'function' and 'input'. It begins 'a,b'"),
        ("function,x,input\na,0,1\na,1,nan\n", "line 3: 'nan'"),
        ("function,x,input\na,0,1\na,1,\n", "line 3: ''"),
        ("function,x,input\na,0,1\na,1", "line 3: 2 cells"),
        ("function,x,input\na,0,1,5\n", "line 2: 4 cells"),
        ("function,x,input\na,0,1\na,1,1\nb,0,1\n", "same number"),
        ("function,x,input\na,0,1\nb,1,1\n", "other positions"),
        ("function,x,input\nc,0,1\n", "only one of the two"),
        ("function;x;input\na;0;1,234\n", "--decimal"),
        ("function,x,T (°C),input\na,0,20,1\n", "no unit for that coordinate"),
        ("function,x,depth,input\na,0,1,1\na,0,2,5\n", "If depth holds a coordinate"),
        ("function;x;input\na;0.5;1,5\n", "mixes"),
    ],
)
def test_bad_tables_name_their_fault(table, cause, tmp_path):
    (tmp_path / "inputs.csv").write_text(table, "utf-8")
    (tmp_path / "values.csv").write_text("function,x,value\na,0,1\n")
    with pytest.raises(ValueError, match=cause) as refusal:
        read(tmp_path)
    assert str(tmp_path / "inputs.csv") in str(refusal.value)


def test_the_decimal_flag_settles_thousands(tmp_path):
    (tmp_path / "inputs.csv").write_text("function;input\na;1,234\n")
    for decimal, number in ("comma", 1.234), ("point", 1234):
        assert read(tmp_path, decimal=decimal, labelled=False)[0].inputs.item() == number


def test_bad_files_name_their_fault(tmp_path, monkeypatch):
    f = random_functions(1, shared=True)
    good = named("inputs points values", f[:3])
    columns = np.ones((64, 30))  # as in MATLAB: a column for each function, and a row of points
    for changes, cause in [
        ({"values": f.values[1:]}, "input functions, but values for"),
        ({"points": f.points[1:]}, "points, but"),
        ({"sensors": f.sensors[1:]}, "'sensors' has shape"),
        ({"inputs": f.inputs * np.nan}, "'inputs' holds NaN"),
        ({"values": np.array(["a"])}, "not an array of real numbers"),
        ({"test_inputs": f.inputs}, "no 'test_values'"),
        ({"test_values": f.values}, "no place for 'test_values'"),
        ({"inputs": f.inputs[..., 0].T, "values": f.values[..., 0].T}, "transposed"),
        ({"inputs": columns, "points": columns[:, :1].T, "values": columns}, "look transposed"),
        ({"points": np.ones((2, 50))}, "Are they transposed"),
        ({"inputs": np.ones((len(f.inputs), 2, 30))}, "put the channels last"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(save(tmp_path, ".npz", **good | changes))
    with pytest.raises(ValueError, match=r"keys: foo\): no known layout"):
        read(save(tmp_path, ".npz", foo=f.inputs))

    for suffix in ".npz", ".mat":
        path = save(tmp_path, suffix, **good)
        whole = path.read_bytes()
        for content, cause in (whole[:-50], "cut short"), (b"", "empty"), (b"MATLAB 7.3 ", "-v7"):
            path.write_bytes(content)
            with pytest.raises(ValueError, match=cause):
                read(path)

    monkeypatch.setattr(array_files, "MAX_BYTES", 100)
    monkeypatch.setattr(csv_tables, "MAX_BYTES", 100)
    write_tables(tmp_path, f)
    for path in save(tmp_path, ".npz", **good), save(tmp_path, ".mat", **good), tmp_path:
        with pytest.raises(ValueError, match="past the limit"):
            read(path)


def test_channels_first_grids_are_asked_about_and_uneven_ones_refused(tmp_path):
    a = np.random.default_rng(0).normal(size=(5, 2, 9, 10))
    path = save(tmp_path, ".npz", a=a, u=a[:, :1])
    with pytest.raises(ValueError, match="fno-channels-first"):
        read(path)
    flat = a.reshape(5, 2, 90).swapaxes(1, 2)
    wanted = flat, unit_grid(9, 10), flat[..., :1], unit_grid(9, 10)
    assert_same(read(path, "fno-channels-first")[0], wanted)
    for key, cause in ("x", "even grid"), ("points", "no place for 'points'"):
        with pytest.raises(ValueError, match=cause):
            read(save(tmp_path, ".npz", a=a[:, 0, 0], u=a[:, 0, 0], **{key: np.arange(10) ** 2}))


def test_files_of_other_programs_are_named(tmp_path):
    path = tmp_path / "data.mat"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", "")
    for content, cause in [
        (path.read_bytes(), "PyTorch"),
        (b"# Created by Octave 9.1", "Octave"),
        (b"\x89HDF\r\n", "h5py"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            read(path)


def test_time_is_a_coordinate_and_tables_pair_across_encodings(tmp_path):
    (tmp_path / "inputs.csv").write_text("function;input\nÉté;1\xa0234,5\nHiver;2\n", "cp1252")
    values = "function,Time [µs],x (m),value\nHiver,1,2,3\nE\u0301te\u0301,1,2,4\n"
    (tmp_path / "values.csv").write_text(values, "utf-8")
    (found,) = read(tmp_path)
    assert found.coordinates == ("x", "t") and found.points.tolist() == [[2, 1]]
    assert found.inputs.ravel().tolist() == [1234.5, 2] and found.values.ravel().tolist() == [4, 3]


def test_sensors_are_matched_by_position_despite_rounding():
    draw, grid = np.random.default_rng(0), unit_grid(5, 7) * [1, 1e-3]
    order = draw.permutation(35)
    given = grid[order] * (1 + 1e-8 * draw.normal(size=grid.shape))
    assert np.array_equal(order[sensor_order(given, grid)], np.arange(35))
    assert sensor_order(given * 1.01, grid) is None


def objects(entries):
    return np.fromiter(entries, object)


BOXES = {
    "floats": lambda x: x.astype(object),
    "floats in Fortran's order": lambda x: np.asfortranarray(x.astype(object)),
    "NumPy's scalars": lambda x: objects(x.flat).reshape(x.shape),
    "arrays": objects,
    "lists": lambda x: objects(x.tolist()),
    "tuples of arrays": lambda x: objects(map(tuple, x)),
}


@pytest.mark.parametrize("box", BOXES)
def test_object_arrays_read_as_the_numbers_that_they_hold(box, tmp_path):
    for seed in SEEDS:
        f = random_functions(seed)
        arrays = named("inputs points values sensors", map(BOXES[box], f[:4]))
        assert_same(read(save(tmp_path, ".npz", **arrays))[0], f)


def test_cell_arrays_read_as_the_numbers_that_they_hold(tmp_path):
    for seed in SEEDS:
        f = random_functions(seed, shared=False)
        arrays = named("inputs points values", (objects(lean(x)) for x in f[:3]))
        assert_same(read(save(tmp_path, ".mat", **arrays))[0], f, 3)


@pytest.mark.parametrize("dtype", [object, float])
def test_a_pair_of_equal_shapes_is_still_a_pair(dtype, tmp_path):
    inputs, points, values = np.random.default_rng(0).normal(size=(3, 7, 2))
    path = save(tmp_path, ".npz", X=np.array([inputs, points], dtype), y=values)
    assert_same(read(path)[0], (inputs[..., None], points[:, None], values[:, None]), 3)


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_meshes_of_different_sizes_are_refused_as_such(suffix, tmp_path):
    meshes = objects(np.ones((count, 2)) for count in (5, 6, 5))
    path = save(tmp_path, suffix, inputs=np.eye(3), points=meshes, values=meshes)
    with pytest.raises(ValueError, match="'points' holds arrays of different sizes.*same number"):
        read(path)


def assert_predicts(folder, suffix, arrays, values, layout=None, **hints):
    """Less the keys in `values`, the file reads as it did for training."""
    trained = read(save(folder, suffix, **arrays), layout)
    rest = {key: array for key, array in arrays.items() if key not in values.split()}
    found = read(save(folder, suffix, **rest), layout, labelled=False, **hints)
    for new, old in zip(found, trained, strict=True):
        is_gridded = values in ("u", "output")
        assert_same(new, old._replace(values=None, points=None if is_gridded else old.points))


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
@pytest.mark.parametrize("layout", WRITERS)
def test_scattered_layouts_predict_less_their_values(layout, suffix, tmp_path):
    for seed in SEEDS:
        f = random_functions(seed)
        arrays = WRITERS[layout](f)
        values = list(arrays)[-1]
        assert_predicts(tmp_path, suffix, arrays | {"sensors": f.sensors, "a": 0.5}, values)


def test_files_with_a_test_set_predict_less_their_values(tmp_path):
    f = random_functions(0, shared=True)
    g = f._replace(inputs=f.inputs[:2] + 1, values=f.values[:2] - 1)
    lu = "X_train0 X_train1 y_train X_test0 X_test1 y_test"
    for keys, arrays, layout in [
        ("inputs points values test_inputs test_points test_values", f[:3] + g[:3], "plain"),
        (lu, f[:3] + g[:3], "lu-aligned"),
        (lu, rows(f) + rows(g), "lu-rows"),
        ("u_train y_train s_train u_test y_test s_test", rows(f) + rows(g), "triples"),
    ]:
        both = keys.split()[2::3]
        for values, flag in itertools.product([" ".join(both), both[1]], [None, layout]):
            path = save(tmp_path, ".npz", **named(keys, arrays))
            kept = {key: x for key, x in np.load(path).items() if key not in values.split()}
            _, test = read(save(tmp_path, ".npz", **kept), flag, labelled=False)
            assert_same(test, g._replace(values=None), 3)


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_points_on_a_line_predict_less_their_values(suffix, tmp_path):
    draw = np.random.default_rng(0)
    for count, each in itertools.product([2, 3, 4, 5, 9], [(), (1,), (5,)]):
        arrays = named(
            "inputs points values", map(draw.random, [(5, 9), (*each, count), (5, count)])
        )
        assert_predicts(tmp_path, suffix, arrays, "values", d=1 if count <= 3 else None)


def test_as_many_points_as_functions_need_the_layout_to_predict(tmp_path):
    inputs, values = np.random.default_rng(0).normal(size=(2, 6, 6))
    for layout, y in ("lu-aligned", values), ("lu-rows", values[:, :1]):
        arrays = named("X_train0 X_train1 y_train", (inputs, inputs[:, :2], y))
        assert_predicts(tmp_path, ".npz", arrays, "y_train", layout)
        with pytest.raises(ValueError, match="--layout lu-aligned or --layout lu-rows"):
            read(tmp_path / "data.npz", labelled=False)


def test_gridded_layouts_predict_less_their_values(tmp_path):
    draw = np.random.default_rng(0)
    for layout in "burgers-tx", "burgers-xt":
        arrays = {"input": draw.random((3, 9)), "output": draw.random((3, 9, 9)), "a": 0.5}
        assert_predicts(tmp_path, ".npz", arrays, "output", layout)

    shapes = [(9,), (9, 2), (2, 9), (1, 9, 9), (9, 9, 9, 2), (2, 9, 9, 9), (1, 9, 9, 9)]
    for a, u in itertools.product(shapes, shapes):
        arrays = {"a": draw.random((3, *a)), "u": draw.random((3, *u))}
        try:
            read(save(tmp_path, ".npz", **arrays))
            layouts = [None]
        except ValueError as error:
            layouts = re.findall(r"--layout (\S+)", str(error))
        assert layouts
        for layout in layouts:
            assert_predicts(tmp_path, ".npz", arrays, "u", layout)


@pytest.mark.parametrize("channels", [1, 3])
def test_volumes_are_read_with_their_channels_first(channels, tmp_path):
    a, grid = np.random.default_rng(0).normal(size=(4, channels, 9, 10, 11)), unit_grid(9, 10, 11)
    flat = a.reshape(4, channels, -1).swapaxes(1, 2)
    for layout in None, "fno-channels-first":
        (found,) = read(save(tmp_path, ".npz", a=a, u=-a[:, :1]), layout)
        assert_same(found, (flat, grid, -flat[..., :1], grid))
    with pytest.raises(ValueError, match="at most 8 channels"):
        read(save(tmp_path, ".npz", a=np.ones((2, 9, 9, 9, 9)), u=a))


def test_a_refusal_names_the_keys_found_and_those_wanted(tmp_path):
    for keys in "force u_train", "force shape":
        path = save(tmp_path, ".npz", **named(keys, np.ones((2, 3, 4))))
        cause = f"data.npz .keys: {keys.replace(' ', ', ')}.*inputs, points, values; or .*a, u$"
        with pytest.raises(ValueError, match=cause):
            read(path)


@pytest.mark.parametrize("prefix", ["", "test_"])
@pytest.mark.parametrize("blank", [False, True])
def test_tables_predict_less_their_values(prefix, blank, tmp_path):
    for seed in SEEDS:
        f = random_functions(seed)
        write_tables(tmp_path, f)
        header, *lines = (tmp_path / "values.csv").read_text("utf-8").splitlines()
        header = header if blank else header.split(",value")[0]
        lines = [line.split(",café")[0] + ",," * blank for line in lines]
        (tmp_path / f"{prefix}values.csv").write_text("\n".join([header, *lines]))
        (tmp_path / f"{prefix}inputs.csv").write_bytes((tmp_path / "inputs.csv").read_bytes())
        assert_same(read(tmp_path, labelled=False)[-1], f._replace(values=None))
        with pytest.raises(ValueError, match=f"{prefix}values.csv"):
            read(tmp_path)


@pytest.mark.parametrize(
    "table, cause",
    [
        ("function,depth,value\na,0,1\n", "values.csv needs a coordinate.* function, value, depth"),
        ("function,x,y,z,t,value\na,0,0,0,0,1\n", "values.csv .* the limit is 3"),
    ],
)
def test_bad_tables_of_values_name_their_fault(table, cause, tmp_path):
    (tmp_path / "inputs.csv").write_text("function,input\na,1\n")
    (tmp_path / "values.csv").write_text(table)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize(
    "title, cells",
    [
        ("time_s", "0.5 0 0 0.5"),
        ("depth", "0 1 0 1"),
        ("clock", "09:00 09:30 09:30 09:00"),
        ("gauge", "left right right left"),
        ("", "1 0 2 3"),
    ],
)
def test_a_column_that_may_be_a_position_is_not_dropped(title, cells, tmp_path):
    lines = [f"{label},{cell},7" for label, cell in zip("aabb", cells.split(), strict=True)]
    (tmp_path / "inputs.csv").write_text("\n".join([f"function,{title},input", *lines]))
    with pytest.raises(ValueError, match=f"inputs.csv.* If {title or 'column 2'} holds a coord"):
        read(tmp_path, labelled=False)


def test_columns_that_cannot_be_positions_are_ignored(tmp_path):
    table = ",function,batch,input,remark\n0,a,1,5,\n1,a,1,4,checked\n2,b,2,3\n3,b,2,6,\n"
    (tmp_path / "inputs.csv").write_text(table)
    assert read(tmp_path, labelled=False)[0].inputs[..., 0].tolist() == [[5, 4], [3, 6]]


def scattered(folder, title, cell, shared=False):
    """Three functions at four points each, with one more column."""
    draw = np.random.default_rng(0).random
    x, y = np.tile(draw((2, 1, 4)), (1, 3, 1)) if shared else draw((2, 3, 4))
    rows = [f"f{i},{x[i, j]},{cell(i, j, y[i, j])},1.5" for i, j in np.ndindex(3, 4)]
    (folder / "inputs.csv").write_text("function,input\nf0,1\nf1,2\nf2,3")
    (folder / "values.csv").write_text("\n".join([f"function,x,{title},value", *rows]))
    return folder


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "title, cell",
    [
        ("y_m", lambda i, j, y: y),
        ("depth (m)", lambda i, j, y: f"{-y:e}"),
        ("pos_y", lambda i, j, y: round(1000 * y)),
    ],
)
def test_a_scattered_coordinate_is_not_dropped(title, cell, shared, tmp_path):
    with pytest.raises(ValueError, match=f"If {title.split()[0]} holds a coordinate"):
        read(scattered(tmp_path, title, cell, shared))


@pytest.mark.parametrize(
    "title, cell, shared",
    [
        ("node", lambda i, j, y: 100 + 7 * j, False),
        ("remark", lambda i, j, y: f"gauge {j}", False),
        ("reynolds", lambda i, j, y: 0.5 + i, False),
        ("error_x", lambda i, j, y: y + i, True),
    ],
)
def test_what_is_no_coordinate_is_ignored_beside_scattered_points(title, cell, shared, tmp_path):
    assert read(scattered(tmp_path, title, cell, shared))[0].points.shape[-2:] == (4, 1)


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match="only NumPy arrays"):
        read(save(tmp_path, ".npz", X=pair(MakesAFolder(), np.ones(2)), y=np.ones((2, 2))))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("compressed", [False, True])
def test_a_mat_file_may_hold_a_string_and_its_cells_count_to_the_limit(
    compressed, tmp_path, monkeypatch
):
    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    path, f = tmp_path / "data.mat", random_functions(0, shared=True)
    scipy.io.savemat(path, WRITERS["deepxde"](f), do_compression=compressed)
    (before,) = read(path)
    words = b"".join(element(1, word) for word in (b"note", b"MCOS", b"string"))
    string = element(14, element(6, struct.pack("<II", 17, 0)) + words + element(14, b""))
    path.write_bytes(path.read_bytes() + string)
    assert_same(read(path)[0], before, 3)

    scipy.io.savemat(path, {"X": pair(np.zeros((100, 100)), f.points)}, do_compression=compressed)
    monkeypatch.setattr(array_files, "MAX_BYTES", 70_000)
    with pytest.raises(ValueError, match="past the limit"):
        read(path)
