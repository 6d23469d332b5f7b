//! Whole archives, with their threads, on loopback.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use verbus::{CallError, Client, Context, ErrorKind, Event, Node, Publisher};
use verbus_proto::history::wire::{Point, Request, SERVICE, Stored, Version};

use super::rig::{Got, decode};
use super::simulated_disk::SimulatedDisk;
use crate::{Archive, RunningArchive};

const TIMEOUT: Duration = Duration::from_secs(60);
const ANY_PORT: &str = "tcp://127.0.0.1:0";

struct Feed {
    context: Context,
    node: Node,
    publisher: Publisher,
    stream: u64,
}

impl Feed {
    fn new() -> Self {
        let context = Context::new().unwrap();
        let node = context.node(ANY_PORT).unwrap();
        let publisher = node.publisher("orders").unwrap();
        let stream = publisher.next_position().stream.get();
        Self {
            context,
            node,
            publisher,
            stream,
        }
    }

    fn archive(&self, settings: Archive, disk: &SimulatedDisk) -> (RunningArchive, Client) {
        let (settings, address) = (settings.serve(ANY_PORT), self.node.address());
        let archive = RunningArchive::start_on(settings, &self.context, &address, || {
            Ok(Box::new(disk.clone()))
        });
        let archive = archive.unwrap();
        self.publisher.wait_for_subscribers(1, TIMEOUT).unwrap();
        let client = self.client(&archive);
        (archive, client)
    }

    fn client(&self, archive: &RunningArchive) -> Client {
        let address = format!("{}?max_message=17MiB", archive.served_address().unwrap());
        let mut client = self
            .context
            .node(&address)
            .unwrap()
            .client(SERVICE)
            .unwrap();
        client.wait_for_server(TIMEOUT).unwrap();
        client
    }

    fn send(&mut self, bytes: &[u8]) {
        while self.publisher.send(bytes).is_err() {
            assert!(self.publisher.wait(TIMEOUT));
        }
    }

    fn stored(&self, until: u64, wait_ms: u32) -> Vec<u8> {
        Request::Stored {
            from: (self.stream, 0),
            until,
            wait_ms,
            has_digests: false,
        }
        .encode()
    }

    fn confirm(&self, client: &mut Client, until: u64) -> Result<u64, CallError> {
        let reply = client.call(&self.stored(until, 60_000), TIMEOUT)?;
        Ok(Stored::decode(reply.bytes()).unwrap().0.next)
    }

    fn read(&self, client: &mut Client) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        loop {
            let request = Request::Read {
                from: vec![(self.stream, all.len() as u64)],
                patterns: vec![">"],
            };
            let more = decode(
                client.call(&request.encode(), TIMEOUT).unwrap().bytes(),
                |_, got| match got {
                    Some((_, Got::Message(_, _, bytes))) => all.push(bytes),
                    other => assert_eq!(other, None),
                },
            );
            if more == 0 {
                return all;
            }
        }
    }
}

fn quiet() -> Archive {
    Archive::new("folder").on_event(drop)
}

#[test]
fn what_is_confirmed_is_served_after_a_power_cut_even_the_longest_message() {
    let (mut feed, disk) = (Feed::new(), SimulatedDisk::default());
    let (archive, mut client) = feed.archive(quiet(), &disk);
    let sent = [vec![1; 3], vec![], vec![2; 16 << 20], vec![3; 300]];
    for (count, bytes) in (1..).zip(&sent) {
        feed.send(bytes);
        assert_eq!(feed.confirm(&mut client, count), Ok(count));
    }
    disk.state().steps_left = Some(0);
    assert!(archive.close().is_err());
    disk.state().steps_left = None;
    disk.cut_power(&mut Rng::with_seed(0));
    let (archive, mut client) = feed.archive(quiet(), &disk);
    assert!(feed.read(&mut client) == sent);
    archive.close().unwrap();
}

#[test]
fn a_restart_goes_on_from_what_the_publisher_still_has() {
    let (mut feed, disk) = (Feed::new(), SimulatedDisk::default());
    for count in [1, 3, 5] {
        feed.send(b"while it is away");
        let (archive, mut client) = feed.archive(quiet(), &disk);
        assert_eq!(feed.confirm(&mut client, count), Ok(count));
        feed.send(b"just before it is closed");
        feed.node.flush(TIMEOUT).unwrap();
        drop(archive);
    }
    let (archive, mut client) = feed.archive(quiet().until_end(), &disk);
    assert_eq!(archive.wait(Duration::ZERO), Ok(false));
    feed.node.close().unwrap();
    assert_eq!(archive.wait(TIMEOUT), Ok(true));
    assert_eq!(feed.read(&mut client).len(), 6);
}

#[test]
fn a_held_confirmation_is_answered_when_its_wait_is_over_or_the_archive_closes() {
    let (feed, disk) = (Feed::new(), SimulatedDisk::default());
    let (archive, mut client) = feed.archive(quiet(), &disk);
    client
        .request(&feed.stored(1, u32::MAX), Instant::now() + TIMEOUT)
        .unwrap();
    let reply = client.call(&feed.stored(1, 20), TIMEOUT).unwrap();
    assert_eq!(Stored::decode(reply.bytes()).unwrap().0.next, 0);
    archive.close().unwrap();
    while client.poll(1, |_, reply| {
        assert_eq!(Stored::decode(reply.unwrap().bytes()).unwrap().0.next, 0)
    }) == 0
    {
        assert!(client.wait(TIMEOUT));
    }
}

#[test]
fn a_full_disk_stops_the_archive_loudly() {
    let (mut feed, disk) = (Feed::new(), SimulatedDisk::default());
    let (warned, warnings) = mpsc::channel();
    let settings = quiet().on_event(move |event| {
        if let Event::Warning(cause) = event {
            let _ = warned.send(cause);
        }
    });
    let (archive, mut client) = feed.archive(settings, &disk);
    feed.send(b"first");
    assert_eq!(feed.confirm(&mut client, 1), Ok(1));
    disk.state().capacity = Some(0);
    feed.send(b"second");
    let cause = archive.wait(TIMEOUT).unwrap_err();
    assert_eq!(cause.kind(), ErrorKind::Exhausted);
    assert_eq!(archive.close(), Err(cause.clone()));
    assert!(warnings.try_iter().any(|it| it == cause));

    disk.state().capacity = None;
    let (_archive, mut client) = feed.archive(quiet(), &disk);
    assert_eq!(feed.confirm(&mut client, 2), Ok(2));
    assert_eq!(feed.read(&mut client), [&b"first"[..], b"second"]);
}

#[test]
fn any_bytes_get_an_answer_and_do_no_harm() {
    let (mut feed, disk, mut rng) = (Feed::new(), SimulatedDisk::default(), Rng::with_seed(0));
    let (archive, mut client) = feed.archive(quiet(), &disk);
    (0..100).for_each(|_| feed.send(b"order"));
    assert_eq!(feed.confirm(&mut client, 100), Ok(100));
    let numbers = [0, 1, 50, 100, 1 << 63, u64::MAX, feed.stream];
    let (mut answered, mut refused) = (0, 0);
    for _ in 0..2000 {
        let [a, b, c, d] = [(); 4].map(|()| numbers[rng.usize(..numbers.len())]);
        let (from, patterns) = (
            vec![(feed.stream, a), (b, c), (feed.stream, d)],
            vec![">", "a.*"],
        );
        let at = [Point::Time(c), Point::Position((feed.stream, d))][rng.usize(..2)];
        let mut bytes = match rng.u8(..4) {
            0 => Request::Streams {
                since: Version { run: a, change: b },
                at,
            },
            1 => Request::Read { from, patterns },
            2 => Request::Last {
                page: a,
                from,
                patterns,
            },
            _ => Request::Stored {
                from: (feed.stream, a),
                until: b,
                wait_ms: 0,
                has_digests: b % 2 == 0,
            },
        }
        .encode();
        match (rng.u8(..4), rng.usize(..bytes.len())) {
            (0, offset) => bytes.truncate(offset),
            // A longer wait would only make the test slow.
            (1, offset) if offset != 1 && !(32..40).contains(&offset) => bytes[offset] = rng.u8(..),
            _ => {}
        }
        match client.call(&bytes, TIMEOUT) {
            Ok(_) => answered += 1,
            Err(CallError::Failed(_)) => refused += 1,
            Err(cause) => panic!("{bytes:?}: {cause}"),
        }
    }
    assert!(answered > 1000 && refused > 300);
    assert_eq!(feed.read(&mut client).len(), 100);
    archive.close().unwrap();
}

#[test]
fn a_greedy_reader_waits_its_turn() {
    let (mut feed, disk) = (Feed::new(), SimulatedDisk::default());
    let (archive, mut greedy) = feed.archive(quiet(), &disk);
    (0..64).for_each(|_| feed.send(&[0; 64 << 10]));
    assert_eq!(feed.confirm(&mut greedy, 64), Ok(64));
    let mut other = feed.client(&archive);
    // Each of these reads 1 MiB. The first waits until all have been sent, and the 50th for good.
    disk.state().bytes_read = 0;
    disk.state().read_limit = Some(0);
    let (from, patterns) = (vec![(feed.stream, 0)], vec!["none"]);
    let (request, deadline) = (
        Request::Read { from, patterns }.encode(),
        Instant::now() + TIMEOUT,
    );
    (0..200).for_each(|_| _ = greedy.request(&request, deadline).unwrap());
    other.request(&feed.stored(64, 0), deadline).unwrap();
    let mut is_answered = None;
    while other.poll(1, |_, reply| is_answered = Some(reply.is_ok())) == 0 {
        disk.state().read_limit = Some(50 << 20);
        other.wait(TIMEOUT);
    }
    disk.state().read_limit = None;
    assert_eq!(is_answered, Some(true));
}

#[test]
fn bad_settings_are_refused_before_a_folder_is_made_and_so_is_a_second_archive() {
    let (context, parent) = (Context::new().unwrap(), tempfile::tempdir().unwrap());
    let (folder, address) = (parent.path().join("new/archive"), Feed::new());
    let (new, address) = (|| Archive::new(&folder), address.node.address());
    let refusal = |settings: Archive, address| settings.start(&context, address).unwrap_err();
    for cause in [
        refusal(new(), "nowhere"),
        refusal(new().serve("nowhere"), &address),
        refusal(new().serve("tcp://127.0.0.1:0?max_message=1MiB"), &address),
        refusal(new().segment_bytes(1), &address),
        refusal(new().segment_bytes(1 << 20).keep_bytes(1 << 20), &address),
        refusal(new().keep_for(Duration::ZERO), &address),
    ] {
        assert_eq!(cause.kind(), ErrorKind::Invalid, "{cause}");
    }
    assert!(!folder.exists());
    assert_eq!(
        refusal(new().peers(["nowhere"]), &address).kind(),
        ErrorKind::Invalid
    );
    let first = new().start(&context, &address).unwrap();
    assert_eq!(refusal(new(), &address).kind(), ErrorKind::InUse);
    first.close().unwrap();
    new().start(&context, &address).unwrap().close().unwrap();
}
