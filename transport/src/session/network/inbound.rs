//! A subscriber's connections, while its application is elsewhere: queueing them, reporting
//! progress on them, and keeping what they had brought when they go down.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use verbus_proto::stream::ANNOUNCEMENT_LEN_MAX;
use verbus_proto::stream::{Arrival, Control, LostSession, Waiting};
use verbus_proto::wire::SessionInfo;
use verbus_proto::wire::topic::STAMP_LEN;

use super::Network;
use super::backlog::Backlog;
use crate::events::{Role, StreamId};
use crate::runtime::clock::earlier;
use crate::state::peer::ConnectedPeer;

/// What a subscriber keeps of publishers that came and went before it polled, and what each
/// counts for besides its bytes.
pub const KEPT_LEN_MAX: usize = 64 << 20;
const KEPT_OVERHEAD: usize = 16 << 10;

/// A subscriber reports progress this many times within `liveness`, at most.
const REPORTS_PER_LIVENESS: u32 = 40;

/// How long a goodbye may take.
const GOODBYE_MAX: Duration = Duration::from_millis(250);

/// The session that a connection brings.
pub struct InboundStream {
    pub info: SessionInfo,
    /// In a group, the session that has taken its place.
    pub successor: Option<u64>,
    pub first: u64,
    pub progress: Arc<AtomicU64>,
    /// `None` in a group, whose fabric does the reporting.
    report_every: Option<Duration>,
    reported: u64,
    may_report_at: Instant,
    pub is_adopted: bool,
}

impl Network {
    /// Queues a connection that brings a session from message `first`. Returns its progress.
    pub fn open_session(
        &mut self,
        (intake, place): (usize, usize),
        key: usize,
        mut info: SessionInfo,
        first: u64,
    ) -> Arc<AtomicU64> {
        let connections = self.connections.len();
        let (intake, connection) = (&mut self.intakes[intake], &mut self.connections[key]);
        let (address, progress) = (&intake.node.address, Arc::new(AtomicU64::new(first)));
        let is_unicast = !address.scheme.is_group();
        if is_unicast && intake.listener.is_none() {
            // The place has one publisher, whatever program that is.
            info.publisher = place as u64;
        }
        let announced = ANNOUNCEMENT_LEN_MAX * usize::from(info.is_relay);
        let len_max = (address.options.max_message + STAMP_LEN).max(announced);
        connection.open(&address.options, len_max);
        // Copies of a mirror's messages are compared, and a relay may carry those.
        let is_plain = !info.is_relay && info.mirror.is_none();
        connection.receives = is_plain.then(|| Arc::clone(&intake.receives));
        let peer = connection.peer(Role::Publisher, Some(StreamId(info.stream())));
        let row = connection.row.clone();
        connection.presence = Some(ConnectedPeer::new(&intake.node, &intake.name, peer, row));
        connection.session = Some(Box::new(InboundStream {
            info,
            successor: None,
            first,
            progress: Arc::clone(&progress),
            report_every: is_unicast.then(|| address.options.liveness / REPORTS_PER_LIVENESS),
            reported: first,
            may_report_at: Instant::now(),
            is_adopted: false,
        }));
        intake.arrivals.push(info, key);
        intake.has_news = true;
        intake.node.notifier.mark();
        intake.sessions_max = connections.min(intake.sessions_max + 1);
        intake.unparked.reserve(intake.sessions_max);
        intake.places.reached(place, &info);
        match is_unicast {
            true => self.open_reader(key, false),
            false => self.spares.stock(0, false, false),
        }
        // The publisher counts us from this.
        self.report_progress(key);
        progress
    }

    /// Hands the oldest queued session to the application.
    pub fn next_session(&mut self, intake: usize) -> Option<Arrival<usize>> {
        let arrival = self.intakes[intake].arrivals.pop()?;
        if let Waiting::Whole(_, key) = arrival.waiting {
            let session = self.connections[key].session.iter_mut();
            session.for_each(|session| session.is_adopted = true);
        }
        Some(arrival)
    }

    pub fn report_progress(&mut self, key: usize) {
        if let Some(session) = &mut self.connections[key].session
            && let Some(every) = session.report_every
        {
            session.reported = session.progress.load(Ordering::Relaxed);
            session.may_report_at = Instant::now() + every;
            let report = Control::Progress(session.reported);
            self.send_control(key, report);
        }
    }

    /// Sends the reports that are due, and returns when the next is.
    pub fn report_all_progress(&mut self, now: Instant) -> Option<Instant> {
        let mut due = None;
        for index in 0..self.readers.len() {
            let key = self.readers[index];
            let connection = &self.connections[key];
            // A reader that is behind reports regardless. The publisher's last bytes may be stuck
            // behind what is unread, and then only the answer of its host shows that it has gone.
            let session = connection.session.as_ref().filter(|session| {
                session.progress.load(Ordering::Relaxed) != session.reported
                    || !connection.inbox.is_empty()
            });
            let Some(mut at) = session.map(|session| session.may_report_at) else {
                continue;
            };
            if at <= now {
                self.report_progress(key);
                // The fabric may have a timer to set, so nobody may sleep yet.
                at = now;
            }
            due = earlier(due, Some(at));
        }
        due
    }

    /// Takes the end of a connection's link. One that is still queued gives up the link and its
    /// buffers, so that any number can wait.
    pub fn end_session(&mut self, key: usize) {
        let intake = self.intake_of(self.connections[key].owner);
        let connection = &mut self.connections[key];
        let (Some(intake), Some(session)) = (intake, &connection.session) else {
            return self.disown(key);
        };
        let (intake, first) = (&mut self.intakes[intake], session.first);
        if session.successor.is_none() {
            intake.arrivals.note_departure(session.info);
        }
        if session.is_adopted {
            return self.disown(key);
        }
        let frames = connection.inbox.iter().map(|frame| frame.bytes());
        let parts = || {
            [connection.backlog.bytes()]
                .into_iter()
                .chain(frames.clone())
        };
        let (len, mut bytes) = (parts().map(<[u8]>::len).sum(), Vec::new());
        let has_memory = bytes.try_reserve_exact(len).is_ok();
        let pooled = connection.offers.as_ref().map_or(0, |it| it.pooled_len());
        let cost = if has_memory {
            len + pooled + KEPT_OVERHEAD
        } else {
            !0
        };
        let reduce = |info, _| LostSession::of_frames(info, first, parts(), &intake.filter);
        if !intake.arrivals.keep(|queued| *queued == key, cost, reduce) {
            return self.close(key, None);
        }
        parts().for_each(|part| bytes.extend_from_slice(part));
        connection.backlog = Backlog::holding(bytes);
        self.disown(key);
        self.detach(key);
    }

    /// Closes a subscriber's connection, with a goodbye if it `is_leaving` on purpose.
    pub fn close_session(&mut self, key: usize, is_leaving: bool) {
        let intake = self.intake_of(self.connections[key].owner);
        let connection = &mut self.connections[key];
        connection.changes = None;
        let Some(session) = connection.session.take() else {
            return self.close(key, None);
        };
        if let Some(intake) = intake {
            self.intakes[intake].arrivals.note_departure(session.info);
        }
        if is_leaving && connection.down.is_none() && session.report_every.is_some() {
            connection.presence = None;
            if connection.publisher.is_some() {
                // Our successor goes on from there.
                let next = session.progress.load(Ordering::Relaxed);
                self.send_control(key, Control::Progress(next));
            }
            self.send_control(key, Control::Goodbye);
            self.close_when_drained(key, GOODBYE_MAX);
        } else {
            self.close(key, None);
        }
    }
}
