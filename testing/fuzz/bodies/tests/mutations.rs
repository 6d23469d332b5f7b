//! Runs each fuzz target on its seeds, and on seeded mutations of them.

use std::panic::catch_unwind;

use fastrand::Rng;
use verbus_fuzz_bodies::{
    Target, access, addresses, datagrams, feeds, handshakes, history, records, rings, streams,
};

fn mutate(rng: &mut Rng, input: &mut Vec<u8>, other: &[u8]) {
    let at = rng.usize(..=input.len());
    let end = input.len().min(at + (1 << rng.u8(..4)));
    match rng.u8(..8) {
        0..3 => input[at..end]
            .iter_mut()
            .take(1)
            .for_each(|byte| *byte = rng.u8(..)),
        3 => input[at..end].fill([0, 1, 0x7f, 0xff][rng.usize(..4)]),
        4 => rng.fill(&mut input[at..end]),
        5 => _ = input.drain(at..end),
        6 => input.truncate(at),
        _ => {
            let from = rng.usize(..other.len());
            let piece = &other[from..rng.usize(from..=other.len())];
            input.splice(at..at, piece.iter().copied());
        }
    }
}

fn survives(target: &Target, rounds: usize) {
    let seeds = (target.seeds)();
    for (index, seed) in seeds.iter().enumerate() {
        assert!((target.check)(seed) > 0, "seed {index} is refused");
    }
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for seed in seeds.iter().cycle().take(rounds) {
        let mut input = seed.clone();
        for _ in 0..rng.u8(1..5) {
            let other = &seeds[rng.usize(..seeds.len())];
            mutate(&mut rng, &mut input, other);
        }
        match catch_unwind(|| (target.check)(&input)) {
            Ok(count) => accepted += usize::from(count > 0),
            Err(_) => panic!("the input was b\"{}\"", input.escape_ascii()),
        }
    }
    assert!(
        (rounds / 50..rounds).contains(&accepted),
        "{accepted} of {rounds} got through, so one side of the checks is not tested"
    );
}

#[test]
fn records_survive_mutations() {
    survives(&records::TARGET, 10_000);
}

#[test]
fn streams_survive_mutations() {
    survives(&streams::TARGET, 20_000);
}

#[test]
fn history_survives_mutations() {
    survives(&history::TARGET, 10_000);
}

#[test]
fn gets_and_puts_survive_mutations() {
    survives(&access::TARGET, 5000);
}

#[test]
fn datagrams_survive_mutations() {
    survives(&datagrams::TARGET, 2000);
}

#[test]
fn feeds_survive_mutations() {
    survives(&feeds::TARGET, 3000);
}

#[test]
fn handshakes_survive_mutations() {
    survives(&handshakes::TARGET, 10_000);
}

#[test]
fn addresses_survive_mutations() {
    survives(&addresses::TARGET, 5000);
}

#[test]
fn rings_survive_mutations() {
    survives(&rings::TARGET, 1000);
}
