//! Files and feeds, made here and read back.

mod captures;
mod damage;
mod itch_files;
mod live;
mod recordings;
mod sequences;

use std::io::{Read, Write};

use verbus_feeds::synthetic::{Day, Heard};
use verbus_feeds::{Counts, Error};

const SESSION: &[u8; 10] = b"SESSION001";

fn day(messages: usize) -> Vec<Vec<u8>> {
    Day::new(3).take(messages).collect()
}

fn try_read(file: impl Read) -> (Heard, Counts, Result<(), Error>) {
    let (mut heard, mut counts) = Default::default();
    let outcome = verbus_feeds::read(file, &mut heard, &mut counts);
    (heard, counts, outcome)
}

#[track_caller]
fn read(file: &[u8]) -> (Heard, Counts) {
    let (heard, counts, outcome) = try_read(file);
    outcome.unwrap();
    (heard, counts)
}

/// What came before the error, and the error.
#[track_caller]
fn fail(file: &[u8]) -> (Heard, String) {
    let (heard, _, outcome) = try_read(file);
    (heard, outcome.unwrap_err().to_string())
}

fn topics(heard: &Heard) -> Vec<&str> {
    heard.messages().map(|(topic, _)| topic).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}
