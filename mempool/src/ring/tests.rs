use fastrand::Rng;
use verbus_proto::wire::record::Kind;

use super::testing::Sender;
use super::{Claim, Geometry, Memory, Read, Reader, Writer};
use crate::user::Owner;

const RING: usize = 64 << 10;
const LEN_MAX: usize = 200_000;

fn ring(lossy: bool, readers: usize) -> (Writer, Vec<Reader>) {
    let (memory, files) = Memory::create(Geometry::new(RING, LEN_MAX, 0, lossy)).unwrap();
    // SAFETY: the only writer.
    let mut writer = unsafe { Writer::new(memory, 0) };
    let readers = (0..readers).map(|slot| {
        let memory = Memory::open(&files).unwrap();
        assert!(Reader::admitted(&memory, slot, LEN_MAX, false).is_none());
        writer.admit(slot);
        Reader::admitted(&memory, slot, LEN_MAX, slot == 1)
            .unwrap()
            .0
    });
    let readers = readers.collect();
    (writer, readers)
}

/// Returns how many messages the readers missed. With `has_dropper`, only the second may miss any.
fn random_traffic(seed: u64, lossy: bool, has_dropper: bool) -> u64 {
    let (mut rng, (mut writer, mut readers)) = (Rng::with_seed(seed), ring(lossy, 2));
    if has_dropper {
        writer.allow_overtaking(1);
        readers[1].allow_overtaking();
    }
    let mut sender = Sender::new(writer);
    let (mut lens, mut next, mut lost) = (Vec::new(), [0; 2], 0);
    // Both lap tags, so that stale payload would pass for a header.
    let filler = |sequence: u64| [0x41, 0x81, 0x42][sequence as usize % 3];
    let mut read = |reader: &mut Reader, next: &mut u64, lens: &[usize]| {
        let (count, mut run) = (*next % 3, reader.run(next));
        for _ in 0..count {
            let Some(found) = run.peek() else { break };
            let sequence = run.pass(&found);
            assert_eq!(found.topic, sequence as u32);
            assert!(
                found.bytes == vec![filler(sequence); lens[sequence as usize]],
                "seed {seed}"
            );
        }
        drop(run);
        match reader.read().unwrap() {
            Read::Record(record) if record.kind == Kind::POSITION => {
                let position = u64::from_le_bytes(record.body.try_into().unwrap());
                assert!(position == *next || reader.is_lossy, "seed {seed}");
                lost += position - std::mem::replace(next, position);
            }
            Read::Record(record) => {
                assert_eq!((record.kind, record.tag), (Kind::MESSAGE, *next as u32));
                assert!(
                    record.body == vec![filler(*next); lens[*next as usize]],
                    "seed {seed}"
                );
                *next += 1;
            }
            found => assert_eq!(found, Read::Empty),
        }
        reader.publish(*next);
    };
    for turn in 0..20_000 {
        // Periods of small messages outlast a lap, so that clearing stops and starts.
        let len_max = [57, 57, 300, 20_000, LEN_MAX][rng.usize(..=(turn / 2500 % 2) * 4)];
        let (len, sequence) = (rng.usize(..len_max), sender.sequence());
        match rng.usize(..40) {
            0 if len_max > 57 => sender.writer().set_batching(rng.bool()),
            1 => {
                // SAFETY: the latest claim, abandoned straight away.
                sender
                    .writer()
                    .claim(len)
                    .inspect(|claim| unsafe { claim.body() }.fill(filler(turn as u64)));
            }
            2 => sender.abandon_fast(len, filler(turn as u64)),
            3 if turn / 1100 % 3 == 0 => sender.writer().force_burst(),
            _ if sender.send(sequence as u32, &vec![filler(sequence); len]) => lens.push(len),
            // The other reader alone can make room, even for the second's checkpoint.
            _ if has_dropper && rng.usize(..8) == 0 => {
                for _ in 0..2 {
                    sender.writer().flush();
                    while readers[0].is_ready() {
                        read(&mut readers[0], &mut next[0], &lens);
                    }
                    sender.writer().claim(len);
                }
                assert!(sender.writer().claim(len).is_some(), "seed {seed}");
            }
            _ => assert!(!lossy),
        }
        let slot = rng.usize(..2);
        // Readers keep up in some periods and lag in others, so that packing stops and starts.
        let reads = rng.usize(..[6, 2, 6][turn / 1500 % 3]);
        (0..reads).for_each(|_| read(&mut readers[slot], &mut next[slot], &lens));
    }
    sender.writer().flush();
    for (reader, next) in readers.iter_mut().zip(&mut next) {
        while reader.is_ready() {
            read(reader, next, &lens);
        }
        assert_eq!(*next, sender.sequence());
    }
    lost
}

#[test]
fn a_lossless_ring_delivers_everything() {
    assert_eq!(
        (0..4)
            .map(|seed| random_traffic(seed, false, false))
            .sum::<u64>(),
        0
    );
}

#[test]
fn a_lossy_ring_accounts_for_everything() {
    assert!(
        (0..4)
            .map(|seed| random_traffic(seed, true, false))
            .sum::<u64>()
            > 0
    );
}

#[test]
fn a_reader_that_may_be_overtaken_holds_nobody_back() {
    assert!((0..4).all(|seed| random_traffic(seed, false, true) > 0));
}

/// Has `reader`, whose next message is `next`, read and check all that there is.
fn read_numbered(reader: &mut Reader, next: &mut u64) {
    while let Read::Record(record) = reader.read().unwrap() {
        if record.kind == Kind::MESSAGE {
            assert!(record.tag == *next as u32 && record.body.iter().all(|it| *it == *next as u8));
            *next += 1;
        } else {
            assert_eq!(record.body, next.to_le_bytes(), "it was overtaken");
        }
    }
    reader.publish(*next);
}

#[test]
fn a_reader_admitted_in_the_past_gets_half_a_ring_and_the_last_message() {
    for seed in 0..12 {
        let (mut rng, (mut writer, mut readers)) = (Rng::with_seed(seed), ring(seed % 3 == 0, 1));
        if seed % 3 == 1 {
            writer.allow_overtaking(0);
            readers[0].allow_overtaking();
        }
        let (oldest, memory) = (writer.keep_history(false), writer.memory().clone());
        let (mut sender, mut lens, mut read) = (Sender::new(writer), Vec::new(), 0);
        for _ in 0..60 {
            let len_max = [57, 300, 20_000, LEN_MAX][rng.usize(..4)];
            for _ in 0..rng.usize(1..4 + RING / len_max) {
                let (len, sequence) = (rng.usize(..len_max), sender.sequence());
                assert!(sender.send(sequence as u32, &vec![sequence as u8; len]));
                lens.push(len);
                if seed % 3 == 2 {
                    read_numbered(&mut readers[0], &mut read);
                }
            }
            let start = oldest.pin();
            // SAFETY: it is pinned, and nothing is written while the reader is there.
            unsafe { memory.admit_at(1, start) };
            let (mut late, mut next) = Reader::admitted(&memory, 1, LEN_MAX, true).unwrap();
            read_numbered(&mut late, &mut next);
            oldest.unpin();
            assert!(
                next == sender.sequence() && start.sequence < next,
                "seed {seed}"
            );
            if let Some(lost) = (start.sequence as usize).checked_sub(1) {
                let with_one_more: usize = lens[lost..].iter().map(|len| len + 64).sum();
                assert!(with_one_more > RING / 2, "seed {seed}: {with_one_more}");
            }
        }
    }
}

#[test]
fn a_pinned_history_holds_the_writer_and_an_unpinned_one_takes_none_of_its_room() {
    let fill = |writer: &mut Writer| {
        let before = writer.position();
        while writer.write(Kind::MESSAGE, 0, 8, |body| body.fill(1)) {}
        writer.position() - before
    };
    let (mut writer, _) = ring(false, 0);
    let oldest = writer.keep_history(false);
    assert!((0..9999).all(|_| writer.write(Kind::MESSAGE, 0, 8, |body| body.fill(1))));
    let start = oldest.pin();
    fill(&mut writer);
    assert!(writer.position() <= start.position + RING as u64 && oldest.pin() == start);
    oldest.unpin();
    writer.admit(0);
    assert!(fill(&mut writer) >= RING as u64 - 512);
}

#[test]
fn a_full_ring_still_ends() {
    let (mut writer, mut readers) = ring(false, 1);
    while writer.write(Kind::MESSAGE, 0, 8, |body| body.fill(1)) {}
    let sent = writer.sequence() as usize;
    writer.finish();
    let kinds = std::iter::from_fn(|| match readers[0].read().unwrap() {
        Read::Record(record) => Some(record.kind),
        _ => None,
    });
    assert_eq!(
        kinds.collect::<Vec<_>>(),
        [vec![Kind::MESSAGE; sent], vec![Kind::END]].concat()
    );
}

#[test]
fn a_corrupt_ring_is_an_error_and_never_a_fault() {
    let (mut rng, mut refused) = (Rng::with_seed(7), 0);
    for _ in 0..200 {
        let (writer, mut readers) = ring(rng.bool(), 1);
        for position in (0..4096).step_by(8) {
            let word = (rng.u64(..) & !(1 << 31) & !(0xffff << rng.u32(5..9))) | 1 << 30;
            let word = word ^ u64::from(rng.u8(..10) == 0) << 22;
            writer
                .memory()
                .word(position)
                .store(word, std::sync::atomic::Ordering::Relaxed);
        }
        refused += (0..50).filter(|_| readers[0].read().is_err()).count();
    }
    assert!(refused > 0);
}

#[test]
fn readers_can_neither_write_nor_shrink_the_data() {
    let (_memory, files) = Memory::create(Geometry::new(RING, 0, 0, false)).unwrap();
    assert!(rustix::io::pwrite(&files[0], b"x", 0).is_err());
    assert!(rustix::io::pwrite(&files[2], b"x", 0).is_err());
    assert!(
        files
            .iter()
            .all(|file| rustix::fs::ftruncate(file, 0).is_err())
    );
}

#[test]
fn another_layout_is_refused_with_both_versions() {
    let file = || rustix::fs::memfd_create("ring", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let files = [file(), file(), file()];
    rustix::io::write(&files[0], b"verbring\x09\0\0\0\0\0\0\0").unwrap();
    let error = Memory::open(&files).unwrap_err().to_string();
    assert!(error.contains("version 9 and ours 3"), "{error}");
}

#[test]
fn a_ring_that_claims_memory_it_does_not_have_is_refused() {
    let (_memory, files) = Memory::create(Geometry::new(RING, 0, 0, false)).unwrap();
    let mut preamble = [0; 48];
    rustix::io::pread(&files[0], &mut preamble, 0).unwrap();
    preamble[16..24].copy_from_slice(&(1_u64 << 30).to_le_bytes());
    let sparse = rustix::fs::memfd_create("ring", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap();
    rustix::io::write(&sparse, &preamble).unwrap();
    rustix::fs::ftruncate(&sparse, 2 << 30).unwrap();
    rustix::fs::fcntl_add_seals(&sparse, rustix::fs::SealFlags::SHRINK).unwrap();
    let [_, control, arena] = files;
    let error = Memory::open(&[sparse, control, arena])
        .unwrap_err()
        .to_string();
    assert!(error.contains("more memory than it has"), "{error}");
}

/// The bytes of the data file from `offset` on.
fn bytes_at(file: &std::os::fd::OwnedFd, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rustix::io::pread(file, &mut bytes, offset as u64).unwrap();
    bytes
}

#[test]
fn a_ring_has_these_bytes() {
    let geometry = Geometry::new(RING, 0, 0, false);
    let (memory, [data, control, _]) = Memory::create(geometry).unwrap();
    // SAFETY: the only writer.
    let mut sender = Sender::new(unsafe { Writer::new(memory, 7) });
    sender.writer().admit(1);
    assert!(sender.send(0x0a0b, b"abc"));
    sender.writer().set_batching(true);
    assert!(sender.send(1, b"d") && sender.send(2, b"ef"));
    sender.writer().set_batching(false);

    let words = |words: &[u64]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<_>>()
    };
    assert_eq!(bytes_at(&data, 0, 8), b"verbring");
    assert_eq!(
        bytes_at(&data, 8, 40),
        words(&[3, 0x1_0000, 0x4_0000, 0, 0])
    );
    assert_eq!(
        bytes_at(&control, 2 * super::layout::SLOT_LEN, 24),
        words(&[0, 7, 1])
    );
    assert_eq!(
        bytes_at(&data, 0x1_0000, 11),
        b"\x03\0\0\x41\x0b\x0a\0\0abc"
    );
    let packed = b"\x01\0\0\x61\x01\0\0\0d\0\0\0\0\0\0\0\x02\0\0\x61\x02\0\0\0ef";
    assert_eq!(bytes_at(&data, 0x1_0040, packed.len()), packed);
}

#[test]
fn a_reader_cannot_move_another_s_cursor() {
    let (memory, [_, control, _]) = Memory::create(Geometry::new(RING, 0, 0, false)).unwrap();
    let _cursor = memory.attach_reader(0).unwrap();
    // SAFETY: the only writer.
    let mut sender = Sender::new(unsafe { Writer::new(memory, 0) });
    sender.writer().admit(0);
    while sender.send(0, &[0; 1000]) {}
    // Every reader has this file. Each word of the slot's page now says that all has been read.
    let head = sender.writer().position().to_le_bytes();
    let slot_len = super::layout::SLOT_LEN;
    rustix::io::pwrite(&control, &head.repeat(slot_len / 8), slot_len as u64).unwrap();
    assert!(!sender.send(0, &[0; 1000]));
}

#[test]
fn records_are_packed_only_while_every_reader_is_behind() {
    let (writer, mut readers) = ring(false, 2);
    let (mut sender, mut next) = (Sender::new(writer), [0; 2]);
    // Sends `count` messages, which the first `keeping_up` readers take at once. Returns how far
    // apart the last two lie for the first reader, once both have caught up.
    let mut spacing = |count: usize, keeping_up: usize| {
        let mut places = [0; 2];
        let mut drain = |slot: usize| {
            while let Read::Record(record) = readers[slot].read().unwrap() {
                if slot == 0 {
                    places = [places[1], record.body.as_ptr().addr()];
                }
                next[slot] += 1;
            }
            readers[slot].publish(next[slot]);
        };
        for _ in 0..count {
            assert!(sender.send(0, &[0; 32]));
            (0..keeping_up).for_each(&mut drain);
            // A quick pace would be a burst too.
            std::thread::sleep(std::time::Duration::from_micros(1));
        }
        (0..2).for_each(&mut drain);
        places[1] - places[0]
    };
    assert_eq!(spacing(500, 2), 64);
    assert_eq!(spacing(500, 1), 64);
    assert_eq!(spacing(500, 0), 40);
    assert_eq!(spacing(500, 2), 64);
}

/// Claims a body of `len` bytes, announces it, and writes all of it as `byte`.
fn begin_copy(writer: &mut Writer, len: usize, byte: u8) -> Claim {
    let claim = writer.claim(len).unwrap();
    // SAFETY: the claim is the latest.
    unsafe {
        writer.announce(&claim, Kind::MESSAGE, 0);
        writer.fill_end(&claim, &vec![byte; len]);
    }
    claim
}

fn end_copy(writer: &mut Writer, claim: Claim) {
    // SAFETY: callers pass the latest.
    unsafe { writer.commit(claim, Kind::MESSAGE, 0) }
}

fn assert_reads(reader: &mut Reader, len: usize, byte: u8) {
    let read = reader.read().unwrap();
    assert!(matches!(read, Read::Record(record) if record.body == vec![byte; len]));
    reader.publish(0);
}

#[test]
fn an_announced_body_is_copied_early_and_delivered_only_once_it_is_committed() {
    let (mut writer, mut readers) = ring(false, 2);
    let mut memory = Owner::from(vec![0; LEN_MAX]);
    let claim = begin_copy(&mut writer, LEN_MAX, 7);
    let large = readers[0].peek_large().unwrap();
    assert!(!readers[0].read_into(large, 3, &memory.span_mut(0..LEN_MAX).unwrap()));
    assert_eq!(memory.get().unwrap()[LEN_MAX - 4..], [7, 0, 0, 0]);
    assert!(readers.iter_mut().all(|it| it.read() == Ok(Read::Empty)));
    end_copy(&mut writer, claim);
    (readers.iter_mut()).for_each(|it| assert_reads(it, LEN_MAX, 7));

    let claim = begin_copy(&mut writer, LEN_MAX, 8);
    end_copy(&mut writer, claim);
    let large = readers[0].peek_large().unwrap();
    assert!(readers[0].read_into(large, 3, &memory.span_mut(0..LEN_MAX).unwrap()));
    assert_eq!(readers[0].kept(large, 3).body, [8; 3]);
    assert!(
        memory.get().unwrap()[..LEN_MAX - 3]
            .iter()
            .all(|it| *it == 8)
    );
    assert!(!readers[0].is_ready());
    assert_reads(&mut readers[1], LEN_MAX, 8);
}

#[test]
fn a_body_that_has_been_overwritten_is_not_read_into_memory() {
    let (mut writer, mut readers) = ring(true, 1);
    let mut memory = Owner::from(vec![0; LEN_MAX]);
    assert!(writer.write(Kind::MESSAGE, 0, LEN_MAX, |body| body.fill(1)));
    assert!(matches!(readers[0].read(), Ok(Read::Record(it)) if it.kind == Kind::POSITION));
    let large = readers[0].peek_large().unwrap();
    assert!((0..4).all(|_| writer.write(Kind::MESSAGE, 0, LEN_MAX, |body| body.fill(2))));
    assert!(!readers[0].read_into(large, 0, &memory.span_mut(0..LEN_MAX).unwrap()));
}

#[test]
fn idle_pages_go_back_but_for_those_of_unread_bodies_and_open_claims() {
    let (memory, files) = Memory::create(Geometry::new(RING, LEN_MAX, 0, false)).unwrap();
    // SAFETY: the only writer.
    let mut writer = unsafe { Writer::new(memory.clone(), 0) };
    writer.admit(0);
    let mut reader = Reader::admitted(&memory, 0, LEN_MAX, false).unwrap().0;
    let (pages, mut now) = (writer.idle_pages(), std::time::Instant::now());
    let mut after_idling = |kept_from| {
        for _ in 0..2 {
            now += std::time::Duration::from_secs(1);
            pages.give_back(now, [0].into_iter(), kept_from);
        }
        rustix::fs::fstat(&files[2]).unwrap().st_blocks as usize * 512
    };
    let claim = begin_copy(&mut writer, LEN_MAX, 1);
    assert!(after_idling(u64::MAX) >= LEN_MAX);
    end_copy(&mut writer, claim);
    assert!(writer.write(Kind::MESSAGE, 0, LEN_MAX, |body| body.fill(2)));
    assert!(after_idling(u64::MAX) >= 2 * LEN_MAX);
    assert_reads(&mut reader, LEN_MAX, 1);
    assert!(after_idling(0) >= 2 * LEN_MAX);
    assert!((LEN_MAX..LEN_MAX + RING).contains(&after_idling(u64::MAX)));
    assert_reads(&mut reader, LEN_MAX, 2);
    assert_eq!(after_idling(u64::MAX), 0);
    drop(begin_copy(&mut writer, LEN_MAX, 3));
    assert_eq!(after_idling(u64::MAX), 0);
}
