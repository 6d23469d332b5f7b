use std::collections::HashSet;
use std::io::{self, Read};

use verbus_feeds::itch::{Change, Side};
use verbus_feeds::synthetic::{Day, itch_file, itch_message};

use crate::{day, fail, gzip, read, topics, try_read};

#[test]
fn each_message_goes_unchanged_on_the_topic_of_its_locate() {
    let messages = [
        itch_message(b'S', 0, 1, &[b"O"]),
        itch_message(b'D', 7, 2, &[]),
        itch_message(b'R', 7, 3, &[b"BRK.A"]),
        itch_message(b'D', 7, 4, &[]),
        itch_message(b'D', 65535, 5, &[]),
        itch_message(b'R', 7, 6, &[b"ACME"]),
        itch_message(b'R', 7, 7, &[]),
        itch_message(b'V', 0, 8, &[]),
    ];
    let (heard, _) = read(&itch_file(&messages));
    assert_eq!(heard.payloads(), messages);
    let words = [
        "_market", "_7", "BRK_A", "BRK_A", "_65535", "ACME", "ACME", "_market",
    ];
    assert_eq!(topics(&heard), words.map(|word| format!("itch.{word}")));
    assert!(heard.all.iter().map(|message| message.1).eq(1..=8));
}

#[test]
fn a_day_of_twelve_thousand_symbols_has_a_topic_for_each() {
    let (heard, _) = read(&itch_file(Day::new(12_000).take(50_000)));
    assert_eq!(heard.topics.iter().collect::<HashSet<_>>().len(), 12_001);
    for (topic, message) in heard.messages().filter(|(_, message)| message[0] == b'A') {
        assert_eq!(topic.as_bytes()[5..], *message[24..32].trim_ascii());
    }
}

#[test]
fn zero_prefixes_are_sized_by_type() {
    let sizes = "S12 R39 H25 Y20 L26 V35 W12 K28 J35 h21 A36 F40 E31 C36 X23 D19 U35 P44 Q40 B19 I50 N20 O48";
    let message = |entry: &str| vec![entry.as_bytes()[0]; entry[1..].parse().unwrap()];
    let messages: Vec<_> = sizes.split(' ').map(message).collect();
    let mut file: Vec<u8> = messages
        .iter()
        .flat_map(|it| [&[0, 0], &it[..]].concat())
        .collect();
    assert_eq!(read(&file).0.payloads(), messages);

    let offset = file.len();
    file.extend([0, 0]);
    assert_eq!(
        read(&file).0.all.len(),
        23,
        "an empty record ends a session"
    );
    file.extend(b"z what is this");
    let (heard, error) = fail(&file);
    assert_eq!(heard.payloads(), messages);
    assert!(
        error.starts_with(&format!("record 24 at byte offset {offset}: ")) && error.contains("'z'"),
        "{error}"
    );
}

#[test]
fn unknown_types_sizes_and_codes_are_passed_on() {
    let mut messages = day(10);
    messages.insert(0, b"z".into());
    messages.push(itch_message(b'z', 2, 1 << 47, &[b"new"]));
    messages.push(itch_message(b'D', 2, 0, &[&[1; 100]]));
    let odd_side = itch_message(b'A', 2, 0, &[&[0; 8], b"?"]);
    messages.push(odd_side.clone());
    let (heard, counts) = read(&itch_file(&messages));
    assert_eq!(heard.payloads(), messages);
    assert_eq!(
        (counts.unknown, &topics(&heard)[11..]),
        (3, &["itch.B"; 3][..])
    );
    assert_eq!(
        heard.all[11].1, heard.all[10].1,
        "an unknown record must not stall the replay"
    );
    assert_eq!(Change::of(&odd_side), Change::Unreadable);
}

#[test]
fn a_file_cut_anywhere_gives_all_before_the_cut_and_where_it_is() {
    let messages = day(8);
    let (file, mut offset) = (itch_file(&messages), 14);
    for (index, message) in messages.iter().enumerate().skip(1) {
        for cut in offset + 1..offset + 2 + message.len() {
            let (heard, error) = fail(&file[..cut]);
            assert_eq!(heard.payloads(), messages[..index]);
            assert!(
                error.starts_with(&format!("record {} at byte offset {offset}: ", index + 1)),
                "{error}"
            );
        }
        offset += 2 + message.len();
    }
}

#[test]
fn files_joined_by_cat_are_read_through_and_each_names_its_own_locates() {
    let order = |symbol: &[u8]| itch_message(b'A', 1, 9, &[&[0; 13], symbol]);
    let (one, two) = (itch_file(day(2)), itch_file([order(b"ACME")]));
    let (heard, _) = read(&[&one[..], &[0, 0], &two, &one, &[0, 0]].concat());
    let words = ["_market", "A", "ACME", "_market", "A"];
    assert_eq!(topics(&heard), words.map(|word| format!("itch.{word}")));
    assert!(
        fail(&[&one[..], &[0; 512], &two].concat())
            .1
            .starts_with("record 3 ")
    );
}

#[test]
fn gzip_is_read_across_members_and_up_to_a_cut() {
    let messages = day(30_000);
    let file = itch_file(&messages);
    let packed = [gzip(&file[..1001]), gzip(&file[1001..])].concat();
    assert_eq!(read(&packed).0.payloads(), messages);

    let (heard, error) = fail(&packed[..packed.len() / 2]);
    let whole = heard.all.len();
    assert!(whole > 10_000 && heard.payloads() == messages[..whole]);
    let offset = itch_file(&messages[..whole]).len();
    assert!(
        error.starts_with(&format!(
            "record {} at byte offset {offset} of the unpacked",
            whole + 1
        )),
        "{error}"
    );
}

#[test]
fn a_pipe_may_give_one_byte_at_a_time() {
    struct Trickle<'a>(&'a [u8]);
    impl Read for Trickle<'_> {
        fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut bytes[..1])
        }
    }
    let file = itch_file(day(100));
    for file in [gzip(&file), file] {
        let (heard, _, outcome) = try_read(Trickle(&file));
        outcome.unwrap();
        assert_eq!(heard.payloads(), day(100));
    }
}

#[test]
fn any_other_file_is_named_for_what_it_is() {
    for (file, found) in [
        (&b""[..], "it is empty"),
        (b"time,price\n1,2\n", "text that starts \"time,price\\n"),
        (b"PK\x03\x04....", "unzip -p"),
        (b"\x7fELF\x02\x01", "7f 45 4c 46 02 01"),
        (&[0; 100], "00 00 00"),
        (&gzip(b"hello"), "text that starts \"hello\""),
    ] {
        let (heard, error) = fail(file);
        assert!(heard.all.is_empty() && error.contains(found), "{error}");
    }
}

#[test]
fn order_messages_are_read_at_their_offsets() {
    let (order, other, shares, price) = (
        5_u64.to_be_bytes(),
        6_u64.to_be_bytes(),
        300_u32.to_be_bytes(),
        99_u32.to_be_bytes(),
    );
    let change = |kind, body: &[&[u8]]| Change::of(&itch_message(kind, 1, 0, body));
    for kind in *b"AF" {
        let added = Change::Add {
            order: 5,
            side: Side::Sell,
            shares: 300,
            price: 99,
        };
        assert_eq!(
            change(kind, &[&order, b"S", &shares, b"ACME    ", &price]),
            added
        );
    }
    for kind in *b"ECX" {
        assert_eq!(
            change(kind, &[&order, &shares]),
            Change::Reduce {
                order: 5,
                shares: 300
            }
        );
    }
    let replaced = Change::Replace {
        order: 5,
        new_order: 6,
        shares: 300,
        price: 99,
    };
    assert_eq!(change(b'U', &[&order, &other, &shares, &price]), replaced);
    assert_eq!(change(b'D', &[&order]), Change::Delete { order: 5 });
    assert_eq!(
        (change(b'P', &[&order]), Change::of(b"A")),
        (Change::None, Change::Unreadable)
    );
}
