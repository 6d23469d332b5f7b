//! A frame as links, switches, tunnels and small MTUs pass it on.

use etherparse::{IpNumber, PacketBuilder};

const ETHERNET_LEN: usize = 14;

fn ethernet() -> etherparse::PacketBuilderStep<etherparse::Ethernet2Header> {
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 8], [2, 0, 0, 0, 0, 9])
}

fn in_ip(protocol: u8, payload: &[&[u8]]) -> Vec<u8> {
    let (mut frame, builder) = (
        Vec::new(),
        ethernet().ipv4([198, 51, 100, 8], [198, 51, 100, 9], 9),
    );
    let written = builder.write(&mut frame, IpNumber(protocol), &payload.concat());
    written.expect("a payload that fits");
    frame
}

fn in_udp(port: u16, payload: &[&[u8]]) -> Vec<u8> {
    let (mut frame, builder) = (Vec::new(), ethernet().ipv6([0x20; 16], [0x21; 16], 9));
    let written = builder
        .udp(50_000, port)
        .write(&mut frame, &payload.concat());
    written.expect("a payload that fits");
    frame
}

/// Each way to wrap a frame of [`udp_frame`](super::udp_frame): its name, link type and bytes.
pub fn wrappings(frame: &[u8]) -> Vec<(&'static str, u32, Vec<u8>)> {
    let (addresses, typed, ip) = (&frame[..12], &frame[12..], &frame[ETHERNET_LEN..]);
    let tagged = |tag: &[u8]| [addresses, tag, typed].concat();
    let under = |header: &[u8], rest: &[u8]| [addresses, header, rest].concat();
    let gre = |header: &[u8], rest: &[u8]| in_ip(47, &[header, rest]);
    let len = |more: usize| ((ip.len() + more) as u16).to_be_bytes();
    let erspan_3 =
        |last: &[u8]| [b"\x10\0\x22\xeb\0\0\0\x01\x20\x01\0\x01\0\0\0\0\0\0", last].concat();
    let erf = |kind: &[u8], extension: &[u8]| {
        [
            &[0; 8],
            kind,
            &len(32 + extension.len()),
            &[0; 2],
            &len(14),
            extension,
            &[0; 2],
            frame,
        ]
        .concat()
    };
    let mut checksum = flate2::Crc::new();
    checksum.update(frame);
    let on_ethernet = [
        ("Ethernet", frame.to_vec()),
        ("a trailer", [frame, &[7; 16]].concat()),
        ("VLAN", tagged(b"\x81\0\0\x07")),
        (
            "four VLANs",
            tagged(b"\x88\xa8\0\x01\x91\0\0\x02\x81\0\0\x03\x81\0\0\x04"),
        ),
        ("VN-Tag", tagged(b"\x89\x26\0\x01\0\x02")),
        ("E-Tag", tagged(b"\x89\x3f\0\0\0\x01\0\0")),
        ("Cisco metadata", tagged(b"\x89\x09\x01\x01\0\x01\0\x05")),
        ("802.1CB", tagged(b"\xf1\xc1\0\0\0\x01")),
        (
            "HSR",
            tagged(&[&b"\x89\x2f"[..], &len(6), b"\0\x01"].concat()),
        ),
        (
            "Arista 64",
            tagged(b"\xd2\x8b\0\x01\0\x10\x65\0\0\0\0\0\0\x01"),
        ),
        (
            "Arista 48",
            tagged(b"\xd2\x8b\0\x01\x01\x20\x65\0\0\0\0\x01"),
        ),
        (
            "MACsec",
            [&tagged(b"\x88\xe5\0\0\0\0\0\x01")[..], &[7; 16]].concat(),
        ),
        (
            "SNAP",
            tagged(&[&len(8)[..], b"\xaa\xaa\x03\0\0\0"].concat()),
        ),
        ("802.1ah", under(b"\x88\xe7\0\0\0\x01", frame)),
        (
            "PPPoE",
            under(
                &[&b"\x88\x64\x11\0\0\x01"[..], &len(2), b"\0\x21"].concat(),
                ip,
            ),
        ),
        ("MPLS", under(b"\x88\x47\0\x10\0\x40\0\x11\x01\x40", ip)),
        (
            "a pseudowire",
            under(b"\x88\x47\0\x11\x01\x40\0\0\0\0", frame),
        ),
        ("IP in IP", in_ip(4, &[ip])),
        ("MPLS in IP", in_ip(137, &[b"\0\x11\x01\x40", ip])),
        ("GRE", gre(b"\0\0\x08\0", ip)),
        ("NVGRE", gre(b"\x20\0\x65\x58\0\0\x01\0", frame)),
        ("ERSPAN I", gre(b"\0\0\x88\xbe", frame)),
        (
            "ERSPAN II",
            gre(b"\x10\0\x88\xbe\0\0\0\x01\x10\x01\0\x01\0\0\0\0", frame),
        ),
        ("ERSPAN III", gre(&erspan_3(b"\0\0"), frame)),
        (
            "ERSPAN III with a subheader",
            gre(&erspan_3(b"\0\x01\x0c\0\0\0\0\0\0\0"), frame),
        ),
        ("VXLAN", in_udp(4789, &[b"\x08\0\0\0\0\0\x01\0", frame])),
        ("VXLAN-GPE", in_udp(4790, &[b"\x0c\0\0\x01\0\0\x01\0", ip])),
        (
            "Geneve",
            in_udp(6081, &[b"\x01\0\x65\x58\0\0\x01\0\xff\xff\x01\0", frame]),
        ),
        ("GRE in UDP", in_udp(4754, &[b"\0\0\x08\0", ip])),
        ("MPLS in UDP", in_udp(6635, &[b"\0\x11\x01\x40", ip])),
        (
            "TZSP",
            in_udp(37_008, &[b"\x01\0\0\x01\0\x0a\x01\x07\x01", frame]),
        ),
    ];
    let on_others = [
        ("loopback", 0, [b"\x02\0\0\0", ip].concat()),
        ("OpenBSD's loopback", 108, [b"\0\0\0\x02", ip].concat()),
        ("raw IP as 12", 12, ip.into()),
        ("raw IP as 14", 14, ip.into()),
        ("raw IP", 101, ip.into()),
        ("raw IPv4", 228, ip.into()),
        (
            "raw IPv6",
            229,
            in_udp(4754, &[b"\0\0\x08\0", ip])[ETHERNET_LEN..].into(),
        ),
        (
            "Linux cooked",
            113,
            [b"\0\x02\0\x01\0\x06abcdef\0\0", typed].concat(),
        ),
        (
            "Linux cooked 2",
            276,
            [b"\x08\0\0\0\0\0\0\x02\0\x01\x02\x06abcdef\0\0", ip].concat(),
        ),
        ("Cisco HDLC", 104, [b"\x0f\0", typed].concat()),
        ("ERF", 197, erf(b"\x02\x04", b"")),
        (
            "ERF with an extension",
            197,
            erf(b"\x82\x04", b"\x10\0\0\0\0\0\0\0"),
        ),
        (
            "a preamble",
            274,
            [
                b"\x55\x55\x55\x55\x55\x55\x55\xd5",
                frame,
                &checksum.sum().to_le_bytes(),
            ]
            .concat(),
        ),
    ];
    let on_ethernet = on_ethernet.map(|(name, frame)| (name, 1, frame));
    on_ethernet.into_iter().chain(on_others).collect()
}

/// An untagged Ethernet frame's IP packet, in fragments of `len` bytes: a multiple of 8.
pub fn fragments(frame: &[u8], id: u16, len: usize) -> Vec<Vec<u8>> {
    let is_v4 = frame[ETHERNET_LEN] >> 4 == 4;
    let (headers, payload) = frame.split_at(ETHERNET_LEN + if is_v4 { 20 } else { 40 });
    let each = payload.chunks(len).enumerate().map(|(index, part)| {
        let (offset, has_more) = ((index * len) as u16, (index + 1) * len < payload.len());
        let (mut headers, len) = (headers.to_vec(), part.len() as u16);
        if is_v4 {
            let fields = [20 + len, id, (offset / 8) | u16::from(has_more) << 13];
            headers[16..22].copy_from_slice(&fields.map(u16::to_be_bytes).concat());
        } else {
            headers[18..20].copy_from_slice(&(8 + len).to_be_bytes());
            let next = u16::from(std::mem::replace(&mut headers[20], 44)) << 8;
            headers.extend(
                [next, offset | u16::from(has_more), 0, id]
                    .map(u16::to_be_bytes)
                    .concat(),
            );
        }
        [&headers, part].concat()
    });
    each.collect()
}
