//! Links, tags, tunnels and fragments.

use std::process::Command;

use verbus_feeds::synthetic::{fragments, pcap, pcap_of, udp_frame, wrappings};

use crate::captures::{Layout, frame};
use crate::{read, topics};

/// Each kind of capture by name. All hold `payloads()`, sent to port 5000.
fn captures() -> Vec<(String, Vec<u8>)> {
    let frames = payloads().map(|payload| frame(&payload));
    let [one, two] = frames.each_ref().map(|frame| wrappings(frame));
    let mut all = Vec::new();
    for ((name, link, one), (_, _, two)) in one.into_iter().zip(two) {
        if ["Ethernet", "ERSPAN II", "VXLAN"].contains(&name) {
            let parts = [
                fragments(&one, 1, 64),
                fragments(&two, 2, 256).into_iter().rev().collect(),
            ];
            all.push((
                format!("{name} in fragments"),
                pcap(parts.concat().into_iter().map(|it| (0, it))),
            ));
        }
        all.push((name.into(), pcap_of(link, [(0, one), (0, two)])));
    }
    for layout in Layout::all().filter(|layout| layout.is_ng && layout.has_nanos) {
        let [old, simple] = frames.each_ref().map(|frame| frame.len() as u32);
        let blocks = [
            layout.file(1, &[]),
            layout.block(2, &[layout.pair(0, 9), 0, 1, old, old], &frames[0]),
            layout.block(3, &[simple], &frames[1]),
        ];
        all.push((
            format!("old and simple packet blocks, {layout:?}"),
            blocks.concat(),
        ));
    }
    let patched = frames.map(|frame| {
        [
            &[0; 8][..],
            &(frame.len() as u32).to_le_bytes().repeat(2),
            &[0; 8],
            &frame,
        ]
        .concat()
    });
    all.push((
        "patched pcap".into(),
        [b"\x34\xcd\xb2\xa1", &pcap([])[4..], &patched.concat()].concat(),
    ));
    all
}

fn payloads() -> [Vec<u8>; 2] {
    [100, 1001].map(|len| (0..len).map(|at| (at % 251) as u8).collect())
}

#[test]
fn every_wrapping_gives_the_same_datagrams() {
    for (name, file) in captures() {
        let (heard, counts) = read(&file);
        assert!(heard.payloads() == payloads(), "{name}: {counts}");
        assert_eq!(
            (topics(&heard)[0], counts.dropped().count()),
            ("udp.239_1_1_1.5000", 0),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs tshark"]
fn tshark_finds_the_same_datagrams_in_every_wrapping() {
    let hex = |bytes: &Vec<u8>| {
        bytes
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
            + "\n"
    };
    let (expected, path) = (
        payloads().iter().map(hex).collect::<String>(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let mut all = captures();
    all.retain(|(_, file)| {
        std::fs::write(&path, file).unwrap();
        let arguments = "-Y udp.dstport==5000 -d udp.port==5000,data -T fields -E occurrence=l -e udp.payload -r";
        let mut tshark = Command::new("tshark");
        let output = tshark.args(arguments.split(' ')).arg(path.path()).output();
        output.expect("tshark is installed").stdout != expected.as_bytes()
    });
    assert_eq!(Vec::from_iter(all.iter().map(|(name, _)| name)), [""; 0]);
}

#[test]
fn what_is_sent_to_a_tunnels_port_and_is_no_tunnel_goes_whole() {
    for port in [4754, 4789, 4790, 6081, 6635, 8472, 37_008] {
        let payload = b"Hello, this is only some text for whoever listens.";
        let frame = udp_frame(format!("239.1.1.1:{port}").parse().unwrap(), payload);
        assert_eq!(read(&pcap([(0, frame)])).0.payloads(), [payload], "{port}");
    }
}

#[test]
fn a_datagram_that_lacks_a_fragment_is_dropped_and_spoils_no_other() {
    let [one, two, three] = [1, 2, 3].map(|byte| fragments(&frame(&[byte; 100]), 7, 40));
    // All have one id. The first lacks its end, and a mirror port has repeated the second's.
    let frames = [&one[..2], &two, &two[2..], &three].concat();
    let (heard, counts) = read(&pcap(frames.into_iter().map(|frame| (0, frame))));
    assert_eq!(heard.payloads(), [[2; 100], [3; 100]]);
    assert_eq!((counts.incomplete, counts.reassembled), (1, 2));

    let starts = (0..1000).map(|id| fragments(&frame(&[0; 100]), id, 40).remove(0));
    let (heard, counts) = read(&pcap(starts.chain(three).map(|frame| (0, frame))));
    assert_eq!((heard.all.len(), counts.incomplete), (1, 1000));
}

#[test]
fn a_last_fragment_that_ends_before_others_is_of_another_datagram() {
    let [long, short] = [200, 50].map(|len| fragments(&frame(&vec![1; len]), 7, 40));
    let frames = [&long[3], &short[1], &long[3], &short[1], &short[0]];
    let (heard, counts) = read(&pcap(frames.map(|frame| (0, frame.clone()))));
    assert_eq!(
        (heard.payloads(), counts.incomplete > 0),
        (vec![&[1; 50][..]], true)
    );
}
