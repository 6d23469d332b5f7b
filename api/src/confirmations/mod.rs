//! Learning how far a stream is on disk at archives.

mod archive;
mod expected;
mod tally;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::history::wire::{Digest, Stored};
use verbus_proto::wire::sequence::is_before;
use verbus_proto::wire::session::is_mirrored;
use verbus_transport::runtime::notifier::Notifier;
use verbus_transport::session::reactor::{Ready, Shared};

use self::archive::Archive;
use self::expected::{Comparison, Expected};
use self::tally::{Quorum, Tally};
use crate::{Client, Context, Error, ErrorKind, Position, Result, StreamId};

/// Tells a publisher which of its messages are synced to disk at enough archives.
///
/// An archive counts for a message only if it also has every earlier one since the position that
/// is [tracked](Confirmations::track). One that is listed under two addresses counts once. Archives
/// may be down, and are asked again when they are back.
///
/// ```no_run
/// use std::time::Duration;
///
/// let context = verbus::Context::new()?;
/// let mut orders = context.node("tcp://10.1.0.7:7000")?.publisher("orders")?;
/// let archives = ["tcp://10.1.0.8:7001", "tcp://10.1.0.9:7001"];
/// let mut confirmations = context.confirmations(archives, 2)?;
/// confirmations.track(orders.next_position());
///
/// orders.send(b"buy 100 ACME")?;
/// confirmations.wait_until(orders.next_position(), Duration::from_secs(5))?;
///
/// // Or without waiting, in the publisher's loop:
/// if confirmations.poll()? > 0 {
///     println!("on two disks: {:?}", confirmations.confirmed(orders.stream()));
/// }
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Confirmations {
    pub(crate) inputs: Shared<Inputs>,
    quorum: Quorum,
    streams: BTreeMap<StreamId, Tally>,
    /// Why there are too few archives, as of their last answers.
    shortage: Option<Error>,
    /// Whether any has ever had other bytes than were sent.
    has_met_conflict: bool,
}

/// What a poll attends to.
pub(crate) struct Inputs {
    archives: Vec<Archive>,
    /// The streams whose next message a gap keeps from being confirmed.
    stuck: BTreeSet<StreamId>,
}

impl Confirmations {
    pub(crate) fn new(context: &Context, addresses: &[String], copies: usize) -> Result<Self> {
        let listed = addresses.len();
        if !(1..=listed).contains(&copies) {
            let message = match listed {
                0 => "no archive is listed; give the address on which one serves history".into(),
                _ => format!(
                    "cannot confirm {copies} copies; ask for at least 1, and at most the {listed} of the archives listed"
                ),
            };
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let archives = addresses.iter().map(|it| Archive::dial(context, it));
        let ids = vec![None; listed];
        Ok(Self {
            inputs: Shared::new(Inputs {
                archives: archives.collect::<Result<_>>()?,
                stuck: BTreeSet::new(),
            }),
            quorum: Quorum { ids, copies },
            streams: BTreeMap::new(),
            shortage: None,
            has_met_conflict: false,
        })
    }

    /// Follows a stream from `first`, which is usually the publisher's
    /// [`next_position`](crate::Publisher::next_position) before it sends. A stream that is
    /// already tracked starts afresh.
    pub fn track(&mut self, first: Position) {
        self.start(first, false);
        self.ask();
    }

    /// Gives the bytes that were sent at `position`, and tracks its stream from there if need be.
    ///
    /// A [mirror](crate::Node::mirror) calls this for each message, in order, since an archive may
    /// have another publisher's message under the same number. Its stream is then confirmed only as
    /// far as the last of these, and only by archives that have the same bytes. Polls and waits fail
    /// once too few can. Other streams have one publisher, and their bytes are not looked at.
    #[inline]
    pub fn expect(&mut self, position: Position, bytes: &[u8]) {
        if is_mirrored(position.stream.get()) {
            self.expect_mirrored(position, bytes);
        } else if !self.streams.contains_key(&position.stream) {
            self.track(position);
        }
    }

    fn expect_mirrored(&mut self, position: Position, bytes: &[u8]) {
        let (stream, tally) = (position.stream, self.streams.get(&position.stream));
        if tally.is_none_or(|it| it.expected.is_none()) {
            let sequence = tally.map_or(position.sequence, |it| it.confirmed.start);
            self.start(Position { stream, sequence }, true);
        }
        let tally = self.streams.get_mut(&stream);
        let expected = tally.and_then(|it| it.expected.as_mut());
        let expected = expected.expect("it was started so");
        expected.add(position.sequence, bytes);
        for (archive, comparison) in self
            .inputs
            .enter()
            .archives
            .iter_mut()
            .zip(&mut expected.by_address)
        {
            if *comparison == Comparison::Level {
                *comparison = Comparison::Going;
                archive.add(stream);
            }
        }
        self.ask();
    }

    fn start(&mut self, first: Position, compares: bool) {
        self.untrack(first.stream);
        let addresses = self.inputs.archives.len();
        let mut tally = Tally::new(first.sequence, addresses);
        tally.expected = compares.then(|| Expected::new(first.sequence, addresses));
        self.streams.insert(first.stream, tally);
        (self.inputs.enter().archives.iter_mut()).for_each(|it| it.add(first.stream));
    }

    /// Stops following a stream.
    pub fn untrack(&mut self, stream: StreamId) {
        if self.streams.remove(&stream).is_some() {
            self.inputs.enter().stuck.remove(&stream);
            (self.inputs.enter().archives.iter_mut()).for_each(|it| it.remove(stream));
            self.ask();
        }
    }

    /// The numbers of a stream that are on disk, as of the last poll or wait. They start at the
    /// tracked position, or after the last gap that was reported. `None` if it is not tracked.
    pub fn confirmed(&self, stream: StreamId) -> Option<Range<u64>> {
        Some(self.streams.get(&stream)?.confirmed.clone())
    }

    /// Takes the archives' answers, and returns how many of them confirmed more. Never waits.
    ///
    /// When gaps leave too few archives for a stream's next message, it fails once with
    /// [`ErrorKind::Lost`], and confirmation starts again after them. It fails each time while too
    /// many archives refuse this client, or have turned out to be the same one.
    #[inline]
    pub fn poll(&mut self) -> Result<usize> {
        // First, so that the caller has had the chance to see what was confirmed before the gap.
        if let Some(&stream) = self.inputs.stuck.first() {
            return Err(self.pass_gap(stream));
        }
        let advances = self.exchange();
        self.shortage.clone().map_or(Ok(advances), Err)
    }

    /// Waits until a poll has something to do. Returns false after `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        crate::wait_any(&[self], timeout)
    }

    /// Waits until [`Confirmations::confirmed`] reaches `next`, which is usually the publisher's
    /// [`next_position`](crate::Publisher::next_position). End any batch first.
    ///
    /// It fails as a poll does, as soon as a gap before `next` is known, and again whenever the
    /// message before `next` was given up. After `timeout`, its error says where each archive is.
    pub fn wait_until(&mut self, next: Position, timeout: Duration) -> Result<()> {
        let (started, Position { stream, sequence }) = (Instant::now(), next);
        loop {
            self.exchange();
            let tally = self.streams.get(&stream).ok_or_else(|| {
                let message = format!("stream {stream} is not tracked; call `track` first");
                Error::new(ErrorKind::Invalid, message)
            })?;
            if let Some((stopped_at, error)) = &tally.loss
                && is_before(*stopped_at, sequence)
                && !is_before(tally.confirmed.start, sequence)
            {
                return Err(error.clone());
            } else if !is_before(tally.confirmed.end, sequence) {
                return Ok(());
            } else if tally.is_barred(&self.quorum, sequence) {
                return Err(self.pass_gap(stream));
            }
            self.shortage.clone().map_or(Ok(()), Err)?;
            let left = timeout.saturating_sub(started.elapsed());
            if left.is_zero() {
                return Err(self.timed_out(next, timeout));
            }
            // Not `wait`, which another stream's gap would end at once.
            let (client, archives) = (self.client(), Archives(&self.inputs.archives));
            client.inner.reactor().wait(client.mode, left, &archives);
        }
    }

    /// The client whose address says how to wait.
    pub(crate) fn client(&self) -> &Client {
        &self.inputs.archives[0].client
    }

    /// Takes answers and sends requests, and returns how many answers confirmed more.
    #[inline]
    fn exchange(&mut self) -> usize {
        let (mut advances, mut has_failures) = (0, false);
        for index in 0..self.inputs.archives.len() {
            while let Some((from, stored, digests)) = self.answer(index) {
                advances += usize::from(self.hear(index, from, stored, &digests));
            }
            has_failures |= self.inputs.archives[index].failure.is_some();
        }
        if has_failures || self.shortage.is_some() {
            self.shortage = self.find_shortage();
        }
        self.ask();
        advances
    }

    #[inline]
    fn answer(&mut self, index: usize) -> Option<(Position, Stored, Vec<Digest>)> {
        self.inputs.enter().archives[index].answer()
    }

    #[inline]
    fn ask(&mut self) {
        for (index, archive) in self.inputs.enter().archives.iter_mut().enumerate() {
            archive.ask(|stream| {
                let tally = &self.streams[&stream];
                (tally.holdings[index].next, tally.expected.is_some())
            });
        }
    }

    fn hear(
        &mut self,
        index: usize,
        from: Position,
        mut stored: Stored,
        digests: &[Digest],
    ) -> bool {
        if self.quorum.ids[index].replace(stored.id) != Some(stored.id) {
            self.meet(index);
        }
        let Some(tally) = self.streams.get_mut(&from.stream) else {
            return false;
        };
        // An answer from before a new folder was met may start beyond what is known of that.
        let follows = !is_before(tally.holdings[index].next, from.sequence);
        if let Some(expected) = tally.expected.as_mut().filter(|_| follows) {
            expected.check(index, from.sequence, &mut stored, digests);
        }
        let has_advanced = tally.hear(&self.quorum, index, from.sequence, stored);
        let comparison = tally.comparison(index);
        if tally.is_asked(index) {
            self.inputs.enter().archives[index].add(from.stream);
        }
        match tally.is_stuck(&self.quorum) {
            true => self.inputs.enter().stuck.insert(from.stream),
            false => self.inputs.enter().stuck.remove(&from.stream),
        };
        if let Comparison::Differs(_) = comparison {
            self.has_met_conflict = true;
            self.shortage = self.find_shortage();
        }
        has_advanced
    }

    /// Starts afresh with an address at which a new archive has answered.
    #[cold]
    fn meet(&mut self, index: usize) {
        for (&stream, tally) in &mut self.streams {
            if !tally.is_asked(index) {
                self.inputs.enter().archives[index].add(stream);
            }
            tally.forget(index);
            match tally.is_stuck(&self.quorum) {
                true => self.inputs.enter().stuck.insert(stream),
                false => self.inputs.enter().stuck.remove(&stream),
            };
        }
        self.shortage = self.find_shortage();
    }

    #[cold]
    fn find_shortage(&self) -> Option<Error> {
        let (archives, quorum) = (&self.inputs.archives, &self.quorum);
        let refusal = |index: usize| archives[index].refusal();
        let is_willing = |index: &usize| quorum.aliases(*index).any(|it| refusal(it).is_none());
        let willing = quorum.archives().filter(is_willing);
        if willing.clone().count() >= quorum.copies {
            let mut streams = self.streams.keys().take_while(|_| self.has_met_conflict);
            return streams.find_map(|stream| {
                let mut conflicts = willing.clone().map(|index| self.conflict(*stream, index));
                let left = conflicts.clone().filter(Option::is_none).count();
                conflicts.find_map(|it| it).filter(|_| left < quorum.copies)
            });
        }
        (0..archives.len()).find_map(refusal).cloned().or_else(|| {
            let mut pairs = quorum.archives().map(|it| (it, quorum.aliases(it).nth(1)));
            let (first, second) = pairs.find_map(|(first, second)| Some((first, second?)))?;
            let message = format!(
                "{} and {} are one archive, which leaves too few for {} copies; list another, or ask for fewer",
                archives[first].address, archives[second].address, quorum.copies
            );
            Some(Error::new(ErrorKind::Invalid, message))
        })
    }

    /// Says where the archive at an address has other bytes than were sent, if it has.
    fn conflict(&self, stream: StreamId, index: usize) -> Option<Error> {
        let Comparison::Differs(sequence) = self.streams[&stream].comparison(index) else {
            return None;
        };
        let message = format!(
            "this archive has another message under {stream}:{sequence}, so it cannot confirm \
             ours; give each session a `?mirror=` of its own"
        );
        Some(Error::new(ErrorKind::Protocol, message).at(&self.inputs.archives[index].address))
    }

    /// Gives up the messages that a stream's gaps bar, and returns the error that says so.
    #[cold]
    fn pass_gap(&mut self, stream: StreamId) -> Error {
        let mut inputs = self.inputs.enter();
        let (archives, quorum) = (&mut inputs.archives, &self.quorum);
        let tally = self.streams.get_mut(&stream).expect("it is tracked");
        let lacks = quorum.archives().filter_map(|index| {
            let (holding, address) = (tally.holding(quorum, index), &archives[index].address);
            let (first, last) = (holding.next, holding.gap_end?.wrapping_sub(1));
            Some(format!("{address} lacks messages {first} to {last}"))
        });
        let message = format!(
            "stream {stream} cannot be confirmed at {}: {}; send them again, and let the publisher keep more with `?ring=`",
            count(quorum.copies),
            Vec::from_iter(lacks).join(", and ")
        );
        let (error, before) = (Error::new(ErrorKind::Lost, message), tally.holdings.clone());
        tally.pass_gap(quorum, error.clone());
        for ((archive, before), after) in archives.iter_mut().zip(before).zip(&tally.holdings) {
            if before.gap_end.is_some() && after.gap_end.is_none() {
                archive.add(stream);
            }
        }
        inputs.stuck.remove(&stream);
        drop(inputs);
        self.ask();
        error
    }

    fn timed_out(&self, Position { stream, sequence }: Position, timeout: Duration) -> Error {
        let behind = self.quorum.archives().filter_map(|index| {
            let next = self.streams[&stream].holding(&self.quorum, index).next;
            let Archive {
                address, failure, ..
            } = &self.inputs.archives[index];
            let failure = self.conflict(stream, index).or(failure.clone());
            is_before(next, sequence).then(|| match (failure, self.quorum.ids[index]) {
                (Some(cause), _) => cause.to_string(),
                (None, None) => format!("{address} has not answered"),
                (None, Some(_)) => format!("{address} has yet to store message {next}"),
            })
        });
        let message = format!(
            "timed out after {timeout:?} waiting for {} to confirm stream {stream} up to {sequence}: {}",
            count(self.quorum.copies),
            Vec::from_iter(behind).join(", and ")
        );
        Error::new(ErrorKind::TimedOut, message)
    }
}

fn count(archives: usize) -> String {
    format!("{archives} archive{}", if archives == 1 { "" } else { "s" })
}

/// Ready when any archive is.
struct Archives<'a>(&'a [Archive]);

impl Ready for Archives<'_> {
    fn is_ready(&self) -> bool {
        self.0.iter().any(Archive::is_ready)
    }

    fn request_wake(&self, on: bool) -> bool {
        (self.0.iter()).fold(false, |is_new, it| it.request_wake(on) | is_new)
    }

    fn ready_at(&self) -> Option<Instant> {
        self.0.iter().filter_map(Archive::ready_at).min()
    }
}

impl Ready for Inputs {
    fn is_ready(&self) -> bool {
        !self.stuck.is_empty() || Archives(&self.archives).is_ready()
    }

    fn request_wake(&self, on: bool) -> bool {
        Archives(&self.archives).request_wake(on)
    }

    fn ready_at(&self) -> Option<Instant> {
        Archives(&self.archives).ready_at()
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        self.archives.iter().for_each(|it| it.notifiers(visit));
    }

    fn park(&self) -> bool {
        self.archives.iter().all(Archive::park)
    }
}
