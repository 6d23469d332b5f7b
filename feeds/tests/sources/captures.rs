use verbus_feeds::synthetic::{mold_packet, pcap, udp_frame};
use verbus_feeds::{Counts, Options};

use crate::{SESSION, day, fail, gzip, read, read_with, topics};

const SECONDS: u32 = 1_700_000_000;

pub fn frame(payload: &[u8]) -> Vec<u8> {
    udp_frame("239.1.1.1:5000".parse().unwrap(), payload)
}

/// How a capture file is laid out.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub is_ng: bool,
    pub is_big_endian: bool,
    pub has_nanos: bool,
}

impl Layout {
    pub fn words(self, words: &[u32]) -> Vec<u8> {
        let order = if self.is_big_endian {
            u32::to_be_bytes
        } else {
            u32::to_le_bytes
        };
        words.iter().copied().flat_map(order).collect()
    }

    /// Two 16-bit fields as one word.
    pub fn pair(self, first: u32, second: u32) -> u32 {
        if self.is_big_endian {
            first << 16 | second
        } else {
            second << 16 | first
        }
    }

    pub fn block(self, kind: u32, words: &[u32], data: &[u8]) -> Vec<u8> {
        let mut body = [&self.words(words), data].concat();
        body.resize(body.len().next_multiple_of(4), 0);
        let len = body.len() as u32 + 12;
        [self.words(&[kind, len]), body, self.words(&[len])].concat()
    }

    /// Frame N is stamped N ticks after `SECONDS`.
    pub fn file(self, link: u32, frames: &[Vec<u8>]) -> Vec<u8> {
        let digits = if self.has_nanos { 9 } else { 6 };
        let mut file = if self.is_ng {
            let resolution = [
                self.words(&[self.pair(9, 1)]),
                vec![digits, 0, 0, 0],
                vec![0; 4],
            ]
            .concat();
            [
                self.block(0x0a0d_0d0a, &[0x1a2b_3c4d, self.pair(1, 0), !0, !0], &[]),
                self.block(
                    1,
                    &[self.pair(link, 0), 65535],
                    if self.has_nanos { &resolution } else { &[] },
                ),
                self.block(5, &[0; 3], &[]),
            ]
            .concat()
        } else {
            let magic = if self.has_nanos {
                0xa1b2_3c4d
            } else {
                0xa1b2_c3d4
            };
            self.words(&[magic, self.pair(2, 4), 0, 0, 65535, link])
        };
        for (tick, frame) in (0..).zip(frames) {
            let (len, ticks) = (
                frame.len() as u32,
                u64::from(SECONDS) * 10_u64.pow(digits.into()) + u64::from(tick),
            );
            file.extend(match self.is_ng {
                true => self.block(6, &[0, (ticks >> 32) as u32, ticks as u32, len, len], frame),
                false => [self.words(&[SECONDS, tick, len, len]), frame.clone()].concat(),
            });
        }
        file
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..8).map(|bits| Self {
            is_ng: bits & 1 > 0,
            is_big_endian: bits & 2 > 0,
            has_nanos: bits & 4 > 0,
        })
    }
}

pub fn two_packets() -> [Vec<u8>; 2] {
    let messages = day(6);
    [
        mold_packet(SESSION, 1, &messages[..3]),
        mold_packet(SESSION, 4, &messages[3..]),
    ]
    .map(|it| frame(&it))
}

#[test]
fn every_container_and_link_gives_the_same_messages_and_times() {
    let ethernet = &frame(b"")[..12];
    let links: [(u32, Vec<u8>); 7] = [
        (1, [ethernet, b"\x08\x00"].concat()),
        (1, [ethernet, b"\x81\x00\x00\x07\x08\x00"].concat()),
        (
            1,
            [ethernet, b"\x88\xa8\x00\x01\x81\x00\x00\x07\x08\x00"].concat(),
        ),
        (
            113,
            b"\x00\x02\x00\x01\x00\x06abcdef\x00\x00\x08\x00".into(),
        ),
        (
            276,
            b"\x08\x00\x00\x00\x00\x00\x00\x02\x00\x01\x02\x06abcdef\x00\x00".into(),
        ),
        (101, vec![]),
        (0, vec![2, 0, 0, 0]),
    ];
    for (layout, (link, header)) in
        Layout::all().flat_map(|layout| links.iter().map(move |link| (layout, link)))
    {
        let frames = two_packets().map(|frame| [header, &frame[14..], b"FCS!"].concat());
        let (heard, _) = read(&gzip(&layout.file(*link, &frames)));
        assert_eq!(heard.payloads(), day(6), "{layout:?} {link}");
        assert_eq!(
            topics(&heard)[..4],
            ["itch._market", "itch.A", "itch.B", "itch.C"]
        );
        let tick = if layout.has_nanos { 1 } else { 1000 };
        assert_eq!(
            heard.all[5].1,
            u64::from(SECONDS) * 1_000_000_000 + tick,
            "{layout:?}"
        );
    }
}

#[test]
fn a_capture_that_breaks_off_names_the_packet_and_keeps_what_was_held() {
    let messages = day(6);
    let frames =
        [0, 4, 5].map(|at| frame(&mold_packet(SESSION, at as u64 + 1, &messages[at..=at])));
    for layout in Layout::all() {
        let (file, offset) = (layout.file(1, &frames), layout.file(1, &frames[..2]).len());
        for cut in offset + 1..file.len() {
            let (heard, error) = fail(&file[..cut]);
            assert_eq!(
                (heard.payloads(), &heard.gaps[..]),
                (vec![&messages[0][..], &messages[4]], &[(1, 3)][..])
            );
            assert!(
                error.starts_with(&format!("record 3 at byte offset {offset}: ")),
                "{error}"
            );
        }
    }
}

#[test]
fn a_block_of_any_kind_with_an_impossible_length_is_named() {
    for layout in Layout::all().filter(|layout| layout.is_ng) {
        let file = layout.file(1, &two_packets());
        for kind in (0..12).chain([0xbad, 0x4000_0bad, 0x8000_0001]) {
            for len in (0..12).chain([16]) {
                let block = layout.words(&[kind, len, 0, 20, 0, 0, 0, 0]);
                let (heard, error) = fail(&[&file[..], &block].concat());
                assert_eq!(heard.payloads(), day(6));
                let place = format!("byte offset {}: the block's length", file.len());
                assert!(error.contains(&place), "{kind} {len}: {error}");
            }
        }
    }
}

#[test]
fn a_link_that_cannot_be_read_is_named() {
    for layout in Layout::all() {
        assert!(
            fail(&layout.file(105, &two_packets()))
                .1
                .contains("link type 105")
        );
    }
}

#[test]
fn other_udp_goes_whole_and_what_is_not_udp_is_no_loss() {
    let other = udp_frame("10.0.0.9:53".parse().unwrap(), b"anything");
    let (mut tcp, mut arp) = (other.clone(), other.clone());
    (tcp[23], arp[13]) = (6, 6);
    let text = udp_frame(
        "239.1.1.2:1".parse().unwrap(),
        &mold_packet(b"  NOT.ITCH", 1, &[b"hello".into()]),
    );
    let zeros = udp_frame("239.1.1.3:1".parse().unwrap(), &[0; 20]);
    let frames = [other, tcp.clone(), arp.clone(), text, zeros];
    let (heard, counts) = read(&pcap(frames.map(|frame| (0, frame))));
    assert_eq!(
        topics(&heard),
        ["udp.10_0_0_9.53", "mold.NOT_ITCH", "udp.239_1_1_3.1"]
    );
    assert_eq!(heard.payloads()[..2], [&b"anything"[..], b"hello"]);
    assert_eq!((counts.not_udp, counts.dropped().count()), (2, 0));

    let (_, error) = fail(&pcap([(0, tcp), (0, arp)]));
    assert!(
        error.contains("no UDP datagram") && error.contains("not UDP: 2"),
        "{error}"
    );
}

#[test]
fn what_cannot_be_read_is_named_and_counted_as_dropped() {
    let [one, mut two] = two_packets();
    two[12..14].copy_from_slice(b"\x12\x34");
    let layout = Layout::all().find(|layout| layout.is_ng).unwrap();
    let file = [
        layout.file(1, &[one, two]),
        layout.block(0x77, &[], b"news"),
    ]
    .concat();
    let (heard, counts) = read(&file);
    assert_eq!(
        (
            heard.all.len(),
            counts.unsupported,
            counts.dropped().count()
        ),
        (3, 2, 1)
    );
    let notes = heard.notes.concat();
    assert!(
        notes.contains("EtherType 0x1234") && notes.contains("type 0x77"),
        "{notes}"
    );
}

#[test]
fn captures_joined_by_cat_are_read_through() {
    let [one, two] = two_packets().map(|frame| [frame]);
    for (first, second) in Layout::all().flat_map(|it| Layout::all().map(move |other| (it, other)))
    {
        if first.is_ng == second.is_ng {
            let (heard, _) = read(&[first.file(1, &one), second.file(1, &two)].concat());
            assert_eq!(heard.payloads(), day(6));
        }
    }
}

#[test]
fn a_short_snap_length_gives_the_whole_messages_and_a_gap_for_the_rest() {
    let (all, [one, two]) = (day(6), two_packets());
    let cut = |frame: &[u8], by: usize| (0, frame[..frame.len() - by].to_vec());
    let (heard, counts) = read(&pcap([cut(&one, 1), cut(&two, 1)]));
    assert_eq!(heard.payloads(), [0, 1, 3, 4].map(|at| &all[at][..]));
    assert_eq!(
        (&heard.gaps[..], counts.snapped),
        (&[(2, 1), (4, 1)][..], 2)
    );

    let other = udp_frame("10.0.0.9:53".parse().unwrap(), b"anything");
    for cut in [cut(&other, 1), cut(&other, 20), cut(&two, two.len() - 50)] {
        let (heard, counts) = read(&pcap([(0, one.clone()), cut.clone()]));
        assert_eq!((heard.all.len(), counts.unreadable), (3, 1));
        assert!(fail(&pcap([cut])).1.contains("tcpdump -s 0"));
    }
}

#[test]
fn a_wrong_checksum_is_damage_only_where_others_are_right() {
    let all = day(10);
    let capture = |is_wrong: fn(usize) -> bool| {
        pcap((0..10).map(|at| {
            let mut frame = frame(&mold_packet(SESSION, at as u64 + 1, &all[at..=at]));
            frame[40] ^= u8::from(is_wrong(at));
            (0, frame)
        }))
    };
    let (heard, counts) = read(&capture(|_| true));
    assert_eq!((heard.all.len(), counts), (10, Counts::default()));

    let damaged = capture(|at| [0, 4, 9].contains(&at));
    let (heard, counts) = read(&damaged);
    assert_eq!(
        (heard.all.len(), &heard.gaps[..]),
        (7, &[(3, 1), (7, 1)][..])
    );
    assert_eq!(
        (counts.damaged, counts.unreadable),
        (3, 1),
        "the first has no place"
    );
    let options = Options {
        ignores_checksums: true,
        ..Options::default()
    };
    assert_eq!(read_with(&damaged, &options).0.payloads(), all);
}

#[test]
fn a_checksum_that_linux_left_to_the_adapter_is_no_damage() {
    let [one, mut two] = two_packets();
    let words = two[26..34].chunks(2).chain([&[0, 17][..], &two[38..40]]);
    let sum: u32 = words
        .map(|it| u32::from(u16::from_be_bytes([it[0], it[1]])))
        .sum();
    two[40..42].copy_from_slice(&((sum % 0xffff) as u16).to_be_bytes());
    assert_eq!(read(&pcap([(0, one), (0, two)])).0.payloads(), day(6));
}
