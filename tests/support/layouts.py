"""Miniature datasets in the benchmarks' real layouts."""

import itertools
import zlib

import torch

from tasks.datasets.formats import METADATA
from tasks.datasets.labels import SPLITS
from tests.support.synthetic import write_image

VOCABULARIES = {
    "mit-states": (["old", "ripe", "wet"], ["apple", "car", "dog"]),
    "ut-zappos": (["Faux.Fur", "Leather", "Suede"], ["Boots.Mid-Calf", "Sandals", "Shoes.Flats"]),
    "vaw-czsl": (["chain-link", "in_the_air", "orange"], ["orange", "t_shirt", "teddy_bear"]),
    "clothing16k": (["black", "blue", "red"], ["dress", "shirt", "suit"]),
}


def rows_of(manifest):
    labels, objs = manifest.labels, len(manifest.labels.objs)
    entries = zip(manifest.images, labels.pairs, labels.splits, strict=True)
    return [(image, labels.attrs[pair // objs], labels.objs[pair % objs], SPLITS[s]) for image, pair, s in entries]


def put_image(path):
    write_image(path, zlib.crc32(path.name.encode()))


def write_czsl(root, name, *, raw=False, lists=True):
    """Returns its usable rows. The diagonal is unseen: one pair of it in val, and two in test."""
    (attrs, objs), records = VOCABULARIES[name], []
    for (a, attr), (o, obj) in itertools.product(enumerate(attrs), enumerate(objs)):
        for n, split in enumerate(["train", "train", "val", "test"] if a != o else ["test" if a else "val"] * 2):
            file = f"{name[0]}{a}{o}{n}" + ("%20[1]*(a+b).jpg" if name == "mit-states" else ".72.jpg")
            records.append({"image": f"{attr}_{obj}/{file}", "attr": attr, "obj": obj, "set": split})
            path = f"images/{attr}_{obj}/{file}"
            if name == "ut-zappos":
                records[-1]["_image"] = f"Shoes/Flats/Levi's&#174; Kids/{file}"
                path = f"ut-zap50k-images/{records[-1]['_image']}" if raw else path
            put_image(root / (f"release_dataset/images/{attr} {obj}/{file}" if raw and name == "mit-states" else path))
    unused = [{"image": "adj_x/1.jpg", "attr": attr, "obj": objs[0], "set": "NA"} for attr in ("NA", "Polyurethane")]
    torch.save(unused + records, root / METADATA, _use_new_zipfile_serialization=name == "vaw-czsl")
    torch.save({"features": torch.ones(1)}, root / "resnet18_featurers.t7")
    for split in SPLITS if lists else ():
        pairs = {("+" if name == "vaw-czsl" else " ").join((r["attr"], r["obj"])) for r in records if r["set"] == split}
        (root / "compositional-split-natural").mkdir(exist_ok=True)
        (root / "compositional-split-natural" / f"{split}_pairs.txt").write_text("".join(f"{pair}\n" for pair in pairs))
    return [(r["image"], r["attr"], r["obj"], r["set"]) for r in records]


def _groups():
    return enumerate(itertools.product((0, 1), (0, 1), (0, 0, 1, 2)), start=1)


def write_waterbirds(root, *, moved=False):
    home, lines, rows = (
        root / "waterbird_complete95_forest2water2",
        ["img_id,img_filename,y,split,place,place_filename"],
        [],
    )
    home.mkdir(parents=True)
    for n, (place, y, split) in _groups():
        rows.append((f"00{y}.Bird/Bird_{n}.jpg", ("land", "water")[place], ("landbird", "waterbird")[y], SPLITS[split]))
        lines.append(f"{n},{rows[-1][0]},{y},{split},{place},/o/ocean/{n}.jpg")
        put_image(root / f"images/{rows[-1][1]}_{rows[-1][2]}/Bird_{n}.jpg" if moved else home / rows[-1][0])
    (home / "metadata.csv").write_text("\n".join(lines))
    return rows


def write_celeba(root, kind):
    """`kind` is official, kaggle or moved."""
    rows, attributes, partition = [], [], []
    for n, (male, blond, split) in _groups():
        rows.append((name := f"{n:06}.jpg", ("female", "male")[male], ("dark", "blond")[blond], SPLITS[split]))
        attributes.append([name, "-1", str(2 * blond - 1), "1", str(2 * male - 1), "1"])
        partition.append([name, str(split)])
        folders = {"official": "Img/img_align_celeba", "kaggle": "img_align_celeba/img_align_celeba"}
        put_image(root / folders.get(kind, f"images/{rows[-1][1]}_{rows[-1][2]}") / name)
    header = ["Bald", "Blond_Hair", "Chubby", "Male", "Young"]
    if kind == "official":
        lines = [str(len(rows)), " ".join(header) + " ", *(" ".join(v.rjust(2) for v in row) for row in attributes)]
        files = {"Anno/list_attr_celeba.txt": lines, "Eval/list_eval_partition.txt": map(" ".join, partition)}
    else:
        files = {"list_attr_celeba.csv": map(",".join, [["image_id", *header], *attributes])}
        files["list_eval_partition.csv"] = map(",".join, [["image_id", "partition"], *partition])
    for name, lines in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes("\r\n".join(lines).encode())
    return rows
