"""`data.labels` is read by its headings, and what is ambiguous is refused."""

from pathlib import Path

import pytest

from runner.datasets.label_file import LabelFile
from runner.errors import InvalidInput

FILES = ("a.jpg", "b c.png", "sub/10.jpg")
LABELLED = {"a.jpg": "cat", "b c.png": "dog, big", "sub/10.jpg": "cat"}
NUMBERED = ("0.jpg", "1.jpg", "2.jpg")


def read(text, files=FILES, *, encoding="utf-8", training=False, folder="photos"):
    root = Path(folder).absolute()
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    Path("labels").write_bytes(text.encode(encoding))
    labels = LabelFile(Path("labels"), root, {".jpg", ".png"}).labels_of([root / name for name in files], training)
    return {str(file.relative_to(root)): label for file, label in labels.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        'a.jpg,cat\nb c.png,"dog, big"\nsub/10.jpg,cat\n',
        'File Name,Label\r\n"a.jpg", cat\r\n\r\nb c.png,"dog, big"\r\n10.jpg,cat\r\n,\r\n',
        "sep=;\nBild;Tier\na.jpg;cat\nb c.png;dog, big\nsub\\10.jpg;cat",
        "id\tbreed\na\tcat\nb c\tdog, big\n10\tcat\n",
        "./a.jpg cat\nb c.png   dog, big\n/elsewhere/sub/10.jpg cat\n",
        '"a.jpg" "cat"\n"b c.png" "dog, big"\n"10.jpg" "cat"\n',
        'n file label\n1 C:\\old\\a.jpg cat\n2 "b c.png" "dog, big"\n3 sub/10.jpg cat\n',
        ',animal,path\n0,cat,a.jpg\n1,"dog, big",b c.png\n2,cat,10.jpg\n',
        'Our pets,\nSaved on Monday\n\nfile,label\na.jpg,cat\nb c.png,"dog, big"\n10.jpg,cat\n',
        'image,width,class\na.jpg,4,cat\nb c.png,4,"dog, big"\n10.jpg,4,cat\n',
        "name;place;label\na.jpg;old/a.jpg;cat\nb c.png;old/b c.png;dog, big\n10.jpg;old/sub/10.jpg;cat",
        "id;url;label\na;x/1.jpg;cat\nb c;x/2.jpg;dog, big\n10;x/3.jpg;cat",
        'cat\n"dog, big"\ncat\n',
        "cat\t/old/a.jpg\ndog, big\t/old/b c.png\ncat\t/old/sub/10.jpg",
        "C:\\My Pets\\a.jpg cat\nC:\\My Pets\\b c.png dog, big\n10.jpg cat",
    ],
)
def test_each_form_of_a_label_file_gives_the_same(text, encoding):
    assert read(text, encoding=encoding) == LABELLED


@pytest.mark.parametrize(
    "text",
    [
        "id,filename,label\n0,2.jpg,1\n1,0.jpg,1\n2,1.jpg,0\n",
        "id,image_id,label\n0,2,1\n1,0,1\n2,1,0\n",
        "Nr,Bild,Tier\n0,2.jpg,1\n1,0.jpg,1\n2,1.jpg,0\n",
        ",id,label\n0,2,1\n1,0,1\n2,1,0\n",
        "label,id\n1,2\n1,0\n0,1\n",
        "1,2.jpg\n1,0.jpg\n0,1.jpg\n",
        "label id\n1 2\n1 0\n0 1\n",
        "2 1\n0 1\n1 0\n",
        "label\n1\n0.0\n1.000e+00\n",
    ],
)
def test_numbers_are_not_mistaken_for_files(text):
    assert read(text, NUMBERED) == {"0.jpg": "1", "1.jpg": "0", "2.jpg": "1"}


@pytest.mark.parametrize("labels", [("cat", "sea lion", "type 1"), ("sea lion", "cat", "cat")])
def test_labels_alone_may_have_several_words(labels):
    assert read("\n".join(labels), NUMBERED) == dict(zip(NUMBERED, labels, strict=True))


@pytest.mark.parametrize("delimiter", ", ")
def test_a_column_of_splits_holds_images_out(delimiter):
    text = "Our pets\nfile,label,split\n0.jpg,x,train\n1.jpg,y,train\n2.jpg,y,val\n".replace(",", delimiter)
    assert read(text, NUMBERED, training=True) == {"0.jpg": "x", "1.jpg": "y"}
    assert read(text, NUMBERED) == {"2.jpg": "y"}


def test_labels_that_are_almost_the_same_are_pointed_out(caplog):
    assert len(set(read("a.jpg,Cafe\u0301\nb c.png,Caf\xe9\n10.jpg,caf\xe9").values())) == 2
    assert "count as different classes: 'Caf\xe9', 'caf\xe9'" in caplog.text


def test_an_image_without_a_label_is_named(caplog):
    assert read("a.jpg,cat\nb c.png,\n10.jpg,dog") == {"a.jpg": "cat", "sub/10.jpg": "dog"}
    assert "left out: b c.png" in caplog.text


@pytest.mark.parametrize(
    ("folder", "files"), [("photos", ["val/1.jpg"]), ("val", ["1.jpg"]), ("photos", ["1.jpg", "train/2.jpg"])]
)
def test_a_path_does_not_name_a_file_in_another_folder(folder, files):
    with pytest.raises(InvalidInput, match=r"not in .*: train/1\.jpg"):
        read("other.jpg,dog\ntrain/1.jpg,cat\n", [*files, "other.jpg"], folder=folder)


@pytest.mark.parametrize("files", [("1.jpg", "10.jpg", "2.jpg"), ("B.jpg", "a.jpg", "c.jpg")])
def test_labels_alone_are_refused_where_programs_sort_differently(files):
    with pytest.raises(InvalidInput, match="is sorted first"):
        read("cat\ndog\ncat\n", files)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is empty"),
        ("0.jpg,cat\nz.jpg,dog", "not in .*: z.jpg"),
        ("id,label\nz,dog\n0,cat", "not in .*: z"),
        ("id,photo,label\n0,x.jpg,dog\n1,y.jpg,cat", "not in .*: x.jpg"),
        ("x,cat\ny,cat\nz,dog", "no column .* names images"),
        ("x cat\ny cat\nz dog", "no column .* names images"),
        ("0.jpg,cat\n0.jpg,dog", "two labels: cat and dog"),
        ("file,label,split\n0.jpg,cat,train\n0.jpg,cat,val", "two splits"),
        ("0.jpg,cat\n1.jpg,dog,big", "line 2 has 3 columns"),
        ("file label split\n0.jpg cat val\n1.jpg sea lion val", "line 3 has 4 columns"),
        ('0.jpg,cat\n1.jpg,"dog\n2.jpg,cat', "line 2: a cell begins with a quote"),
        ("0.jpg,cat,big\n1.jpg,dog,small", "the heading 'label'"),
        ("id,file,split\n0,0.jpg,val\n1,1.jpg,val", "the heading 'label'"),
        ("cat old/0.jpg train\ndog old/1.jpg val", "the heading 'label'"),
        ("cat old/0.jpg\nsea lion old/1.jpg", "line 2 has 3 columns"),
        ("0.jpg cat train\n1.jpg dog val", "the heading 'label'"),
        ("file,class,category\n0.jpg,cat,pet", "'class' and 'category'"),
        ("id,photo,label\n0,2,cat\n1,0,dog\n2,1,dog", "the heading 'file'"),
        ("0,1\n1,2\n2,0", "the heading 'file'"),
        ("cat\ndog", "one column of 2 lines"),
        ("0.jpg\n1.jpg\n2.jpg", "a file and a label on each line"),
    ],
)
def test_a_bad_label_file_is_refused_with_its_cause(text, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        read(text, NUMBERED)
