use verbus_feeds::synthetic::{COMPRESSIONS, compress, itch_file};

use crate::{day, fail, read, try_read};

#[test]
fn members_of_any_kinds_may_be_joined_padded_or_empty() {
    let (file, skippable) = (itch_file(day(300)), b"\x50\x2a\x4d\x18\x03\0\0\0abc");
    for (one, two) in COMPRESSIONS
        .iter()
        .flat_map(|one| COMPRESSIONS.map(|two| (one, two)))
    {
        let parts = [
            compress(one, &file[..1001]),
            compress(two, b""),
            compress(two, &file[1001..]),
        ];
        let padded = [&skippable[..], &parts.join(&[0; 513][..]), &[0; 10_240]].concat();
        let nested = compress(one, &compress(two, &file));
        for packed in [parts.concat(), padded, nested] {
            assert_eq!(read(&packed).0.payloads(), day(300), "{one} {two}");
        }
    }
}

#[test]
fn a_member_that_is_cut_changed_or_followed_by_rubbish_is_an_error() {
    for kind in COMPRESSIONS {
        let packed = compress(kind, &itch_file(day(20)));
        for cut in 1..packed.len() {
            let (heard, error) = fail(&[&packed[..], &packed[..cut]].concat());
            assert!(
                heard.all.len() >= 20 && error.contains("of the unpacked data"),
                "{kind} {cut}: {error}"
            );
        }
        let mut changed = packed.clone();
        changed[packed.len() / 2] ^= 0x10;
        assert!(try_read(&changed[..]).2.is_err(), "{kind}");
        assert!(
            fail(&[&packed[..], b"rubbish"].concat())
                .1
                .contains("not compressed")
        );
    }
}

#[test]
fn a_window_beyond_the_bound_is_refused_with_the_way_round() {
    let zstd_of_a_gibibyte = b"\x28\xb5\x2f\xfd\x00\xa0\x01\0\0";
    assert!(fail(zstd_of_a_gibibyte).1.contains("zstd -dc"));

    // The block's header, which follows the stream's, gives the dictionary's size.
    let mut xz = compress("xz", b"anything");
    let (mut checksum, len) = (flate2::Crc::new(), 4 * usize::from(xz[12]));
    let filter = xz[12..].windows(2).position(|it| it == [0x21, 1]).unwrap();
    xz[12 + filter + 2] = 36;
    checksum.update(&xz[12..][..len]);
    xz[12 + len..][..4].copy_from_slice(&checksum.sum().to_le_bytes());
    assert!(fail(&xz).1.contains("xz -dc"));
}
