//! ITCH that starts after its directory.

use verbus_feeds::synthetic::{itch_file, itch_message};
use verbus_feeds::{Options, Symbols};

use crate::{day, gzip, read, read_with, topics};

fn delete(locate: u16) -> Vec<u8> {
    itch_message(b'D', locate, 1, &[])
}

fn load(file: &[u8]) -> Result<Symbols, String> {
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, file).unwrap();
    Symbols::load(path.path()).map_err(|error| error.to_string())
}

#[test]
fn each_type_that_carries_a_symbol_names_its_locate() {
    let offsets = [
        ("HYKJhNO", 11),
        ("L", 15),
        ("Q", 19),
        ("AFP", 24),
        ("I", 28),
    ];
    for (kind, at) in offsets
        .iter()
        .flat_map(|(kinds, at)| kinds.bytes().map(move |it| (it, at)))
    {
        let named = itch_message(kind, 13, 1, &[&vec![1; at - 11], b"AAPL"]);
        let (heard, counts) = read(&itch_file([delete(13), named, delete(13)]));
        assert_eq!(topics(&heard), ["itch._13", "itch.AAPL", "itch.AAPL"]);
        assert!(counts.unnamed == 1 && heard.notes[0].contains("locate 13 is unknown"));
    }
}

#[test]
fn a_file_names_locates_until_the_feed_says_otherwise() {
    let options = Options {
        symbols: load(b"13,AAPL\n14,BRK.B\n").unwrap(),
        ..Options::default()
    };
    let other = itch_message(b'H', 14, 1, &[b"ACME"]);
    let (heard, counts) = read_with(
        &itch_file([delete(13), delete(14), other, delete(14)]),
        &options,
    );
    assert_eq!(
        topics(&heard),
        ["itch.AAPL", "itch.BRK_B", "itch.ACME", "itch.ACME"]
    );
    assert!(counts.unnamed == 0 && heard.notes[0].contains("locates change daily"));
}

#[test]
fn a_directory_may_be_a_table_as_people_save_it_or_the_start_of_a_day() {
    let expected = load(b"1,A\n2,B\n3,C\n").unwrap();
    for file in [
        &b"A 1\r\nB  2.0\r\n\r\n# a comment\r\nc\t3"[..],
        b"\xef\xbb\xbfSymbols of the day\n\"Symbol\";Name;Stock Locate\nA;\"Aa; Inc\";1\nB;;2\n;;\nC;\xe9;3\n",
        b"locate|stock\r1|A       \r2|B\r3|C\r1|A\r",
        &gzip(&itch_file(day(50))),
        &itch_file(day(50))[..150],
    ] {
        assert_eq!(load(file).as_ref(), Ok(&expected), "{}", file.escape_ascii());
    }
}

#[test]
fn a_table_that_could_be_misread_is_refused() {
    for (file, complaint) in [
        (&b""[..], "names no symbol"),
        (b"1,A\n2,7203\n", "line 2"),
        (b"1,A\n70000,B\n", "line 2"),
        (b"1,A\n#REF!,B\n", "line 2"),
        (b"1,A,100\n", "in a header"),
        (b"1,TOOLONGTOBE\n", "up to 8"),
        (b"1,A\n1,B\n", "already has"),
        (b"\xff\xfe1\0,\0A\0", "UTF-8"),
    ] {
        let error = load(file).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}
