//! A reader of files that hold anything. It stays inside them, and within its limit.

use std::fs::File;
use std::hint::black_box;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use verbus_mempool::ring::{Geometry, Memory, Read, Reader, Writer};
use verbus_proto::wire::record::Kind;

use super::{MESSAGE_LEN_MAX, RING_LEN, SLOT};
use crate::{SEPARATOR, pieces};

const PREAMBLE_LEN: u64 = 64 << 10;
const PAGE_LEN: u64 = if cfg!(target_arch = "x86_64") {
    4 << 10
} else {
    64 << 10
};
const CURSOR_AT: u64 = (1 + SLOT as u64) * PAGE_LEN;
const STEPS_MAX: usize = 200;

/// The starts of a real ring's preamble, cursor and records.
pub(super) fn seeds() -> Vec<Vec<u8>> {
    let seed = |lossy| {
        let geometry = Geometry::new(RING_LEN, MESSAGE_LEN_MAX, 1, lossy);
        let (memory, files) = Memory::create(geometry).expect("a ring");
        // SAFETY: the memory is new.
        let mut writer = unsafe { Writer::new(memory, 0) };
        writer.admit(SLOT);
        for (len, packs) in [(8, false), (MESSAGE_LEN_MAX, false), (3, true), (70, true)] {
            writer.set_batching(packs);
            assert!(writer.write(Kind::MESSAGE, 0, len, |body| body.fill(1)));
        }
        writer.finish();
        let [data, control, _] = files.map(File::from);
        let ring_at = data.metadata().expect("a file").len() - RING_LEN as u64;
        let parts = [
            (&data, 0, 520),
            (&control, CURSOR_AT, 24),
            (&data, ring_at, 512),
        ];
        let parts = parts.map(|(file, offset, len)| {
            let mut bytes = vec![0; len];
            file.read_exact_at(&mut bytes, offset).expect("a file");
            bytes
        });
        parts.join(SEPARATOR)
    };
    vec![seed(false), seed(true)]
}

/// Makes files as long as the preamble claims. They are sparse, as a peer's could be.
fn forge(input: &[u8]) -> io::Result<[OwnedFd; 3]> {
    let mut pieces = pieces(input);
    let [preamble, cursor, records] = [(); 3].map(|()| pieces.next().unwrap_or_default());
    let claimed = |word: usize| preamble.as_chunks().0.get(word).copied();
    let [ring_len, arena_len, topics_len] =
        [2, 3, 4].map(|word| claimed(word).map_or(0, u64::from_le_bytes).min(1 << 34));
    let len = PREAMBLE_LEN + (topics_len + ring_len).max(RING_LEN as u64);
    let make = |len, start, at| {
        let file = File::from(memfd_create("forged", MemfdFlags::ALLOW_SEALING)?);
        file.set_len(len)?;
        file.write_all_at(start, at)?;
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        io::Result::Ok(file)
    };
    let files = [
        make(len, preamble, 0)?,
        make(65 * PAGE_LEN, cursor, CURSOR_AT)?,
        make(arena_len, &[], 0)?,
    ];
    // At both ends of the ring, so that some records run over its wrap.
    let mut ring = vec![0; RING_LEN];
    let records = &records[..records.len().min(RING_LEN) & !7];
    ring[RING_LEN - records.len()..].copy_from_slice(records);
    ring[..records.len()].copy_from_slice(records);
    files[0].write_all_at(&ring, len - RING_LEN as u64)?;
    Ok(files.map(OwnedFd::from))
}

pub(super) fn read(input: &[u8]) -> usize {
    let Ok(memory) = Memory::open(&forge(input).expect("files in memory")) else {
        return 0;
    };
    // A larger table is as legal, and only slower to copy.
    if memory.geometry().topics <= RING_LEN {
        assert!(memory.topic(0).is_none_or(|record| record.len() <= 272));
    }
    let readers = [false, true].map(|copy| Reader::admitted(&memory, SLOT, MESSAGE_LEN_MAX, copy));
    readers.into_iter().flatten().map(read_records).sum()
}

fn read_records((mut reader, mut sequence): (Reader, u64)) -> usize {
    let mut records = 0;
    let mut touch = |body: &[u8]| {
        assert!(body.len() <= MESSAGE_LEN_MAX);
        assert!(body.is_empty() || body.as_ptr().cast::<u64>().is_aligned());
        black_box((body.first().copied(), body.last().copied()));
        records += 1;
    };
    for _ in 0..STEPS_MAX {
        let mut run = reader.run(&mut sequence);
        while let Some(found) = run.peek() {
            touch(found.bytes);
            run.pass(&found);
        }
        drop(run);
        match reader.read() {
            Ok(Read::Record(record) | Read::TooLarge(record, _)) => touch(record.body),
            Ok(Read::Empty) => {}
            Err(_) => break,
        }
        reader.publish(sequence);
        if !reader.is_ready() {
            break;
        }
    }
    records
}
