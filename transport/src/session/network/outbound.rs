//! A publisher's stream on a network: one log, and a cursor for each subscriber.

use std::sync::Arc;
use std::time::Instant;

use verbus_proto::stream::cursor::Cursor;
use verbus_proto::stream::log::{Log, Mark};
use verbus_proto::stream::{Admitted, Change, SavedCursors, Start};
use verbus_proto::wire::handshake::{Answer, Hello, Purpose};
use verbus_proto::wire::record::{HEADER_LEN, Malformed, footprint};
use verbus_proto::wire::sequence::is_before;
use verbus_proto::wire::topic::{Filter, Topic, Topics};

use super::Network;
use super::backoff::ClaimBackoff;
use super::connection::ConnectionState;
use super::group::Broadcast;
use super::pump::{Body, pump};
use super::regions::Stall;
use super::turn::{Attempt, FabricSlot, LinkRef, Owner};
use crate::config::{Address, Slow};
use crate::error::Result;
use crate::events::Role;
use crate::link::{FastPath, ServiceId};
use crate::state::downstream::{BOTH_ENDS, Downstreams};
use crate::state::node::{NodeState, too_many_peers};
use crate::state::peer::{ConnectedPeer, LAG_PERIOD, PeerCounters};
use crate::state::publication::SharedPublication;

pub struct SubscriberCursor {
    /// The subscriber's own.
    pub id: u64,
    pub connection: usize,
    pub link: LinkRef,
    pub cursor: Cursor<Body>,
    /// False until our handshake message has gone.
    pub is_started: bool,
    /// From then on, the link's fast path. The subscription goes before its link is closed.
    pub fast_path: Option<FastPath>,
    /// The first message not yet sent. Unlike the cursor, it stays put when the log moves on.
    pub sent_until: u64,
}

/// The longest message for [`OutboundStream::send_single`], which copies it without a call.
const SINGLE_LEN_MAX: usize = 64;

impl SubscriberCursor {
    /// Posts the record that was appended while the cursor was level, as `append_short` gave it.
    /// Returns whether a turn is due.
    ///
    /// # Safety
    /// It has a [`FastPath`], and this is as safe as [`FastPath::send`].
    #[inline(always)]
    unsafe fn send_level(&mut self, led: &mut [u8], head: Mark) -> bool {
        let mut lead = [0; 8];
        lead.copy_from_slice(&led[..8]);
        self.cursor.stay_at_head(head);
        self.sent_until = head.sequence;
        // SAFETY: the caller vouches for both.
        let is_turn_due = unsafe { self.fast_path.as_mut().unwrap_unchecked().send(led) };
        led[..8].copy_from_slice(&lead);
        is_turn_due
    }
}

pub struct OutboundStream {
    pub log: Log<Body>,
    /// Whether the log may have a message in the application's memory.
    pub has_regions: bool,
    pub stall: Stall,
    pub topics: Topics,
    pub subscriptions: Vec<SubscriberCursor>,
    /// Shorter messages may try [`OutboundStream::send_single`]. It is 0 unless there is one subscription,
    /// with a [`FastPath`], and nothing has been packed for it since it was last seen level.
    single_below: usize,
    /// Some subscriber has not been sent everything that it may be.
    pub is_backed_up: bool,
    pub backoff: ClaimBackoff,
    pub listening: Option<Attempt>,
    /// In place of that, one for each subscriber that listens.
    pub dials: Vec<usize>,
    pub node: Arc<NodeState>,
    /// Its group, if it is sent to one, and that group's counters.
    pub broadcast: Option<Broadcast>,
    pub group_row: Option<PeerCounters>,
    pub publication: Arc<SharedPublication>,
    /// When a subscriber was last lost.
    pub lost_at: Option<Instant>,
    pub saved: Box<SavedCursors<Body>>,
    next_sample: Instant,
}

impl OutboundStream {
    /// Appends a short message and posts it to every subscriber, if each can take it at once as a
    /// frame of its own. Returns whether a turn is then due, or `None` having done nothing.
    ///
    /// # Safety
    /// The caller has the network to itself, and has not borrowed its fabrics.
    #[inline]
    pub unsafe fn send_fast(&mut self, topic: u32, bytes: &[u8]) -> Option<bool> {
        // With nobody to send to, nothing would ever make a turn due.
        self.subscriptions.first()?;
        for each in &self.subscriptions {
            let fast_path = each.fast_path.as_ref()?;
            // SAFETY: the link is not closed, and the caller vouches for the rest.
            let fits =
                footprint(bytes.len()) <= fast_path.len_max() && unsafe { fast_path.has_room() };
            if !fits || !each.cursor.is_at_head(&self.log, topic) {
                return None;
            }
        }
        let (led, head) = self.log.append_short(topic, bytes)?;
        let mut is_turn_due = false;
        for each in &mut self.subscriptions {
            // SAFETY: as above. Links share no wire, so one's send leaves the others their room.
            is_turn_due |= unsafe { each.send_level(led, head) };
        }
        Some(is_turn_due)
    }

    /// After [`OutboundStream::send_fast`], lets the next messages skip the checks that it has made.
    #[inline]
    pub fn open_single(&mut self) {
        let options = &self.node.address.options;
        // Without a progress thread every send must give the timers their chance.
        // A stamp is added on the slow path.
        if let ([only], true) = (&self.subscriptions[..], options.driver && !options.stamp)
            && let Some(fast_path) = &only.fast_path
        {
            let len_max = (fast_path.len_max() - HEADER_LEN).min(options.max_message);
            self.single_below = len_max.min(SINGLE_LEN_MAX) + 1;
        }
    }

    /// The same as [`OutboundStream::send_fast`] in a straight line, for one subscriber. It calls
    /// `count` if it sends.
    ///
    /// # Safety
    /// As for [`OutboundStream::send_fast`].
    #[inline(always)]
    pub unsafe fn send_single(
        &mut self,
        topic: u32,
        bytes: &[u8],
        count: impl FnOnce(),
    ) -> Option<bool> {
        if bytes.len() >= self.single_below {
            return None;
        }
        // SAFETY: `single_below` vouches for the length and the subscription, whose link is not
        // closed, and the caller for the rest.
        unsafe {
            std::hint::assert_unchecked(bytes.len() <= SINGLE_LEN_MAX);
            let only = self.subscriptions.get_unchecked_mut(0);
            if only.fast_path.as_ref().unwrap_unchecked().has_room()
                && only.cursor.is_still_at_head(&self.log, topic)
                && let Some((led, head)) = self.log.append_short(topic, bytes)
            {
                count();
                return Some(only.send_level(led, head));
            }
        }
        None
    }

    /// Makes room in the log for `len` bytes, unless the policy is to wait for someone.
    #[inline]
    pub fn make_room(&mut self, len: usize) -> bool {
        // Holding everything, this succeeds unless the log must forget something.
        self.log.make_room(len, || 0) || self.forget_for(len)
    }

    #[cold]
    fn forget_for(&mut self, len: usize) -> bool {
        // A group applies the policy itself. What the log dropped, every member would lose.
        let is_unicast = self.broadcast.is_none();
        let keeps_start = is_unicast && self.publication.grace_until().is_some();
        let is_lossy = is_unicast && self.node.address.options.slow == Slow::Drop;
        let connected = self.subscriptions.iter().map(|each| &each.cursor);
        let stream = (&mut self.log, &self.topics);
        (self.saved).make_room(stream, len, connected, keeps_start, is_lossy)
    }

    /// Holds a topic's id, once those in `released` are let go.
    pub fn bind(
        &mut self,
        fabrics: &mut [FabricSlot],
        topic: Topic,
        released: impl Iterator<Item = u32>,
    ) -> Option<u32> {
        let head = self.log.head().sequence;
        released.for_each(|id| self.topics.release(id, head));
        let kept_from = self.kept_from(fabrics);
        let connected = self.subscriptions.iter_mut().map(|each| &mut each.cursor);
        (self.saved).bind(
            (&mut self.log, &mut self.topics),
            topic,
            kept_from,
            connected,
        )
    }

    /// Applies a numbered change of patterns from the subscriber on `connection`.
    pub fn change(
        &mut self,
        connection: usize,
        change: (u32, Change<'_>),
    ) -> Result<(), Malformed> {
        (self.single_below, self.is_backed_up) = (0, true);
        let mut all = self.subscriptions.iter_mut();
        let stream = (&mut self.log, &mut self.topics);
        (all.find(|each| each.connection == connection))
            .map_or(Ok(()), |each| each.cursor.change(stream, change))
    }

    /// Sends each subscriber what its link takes, and returns the number of frames.
    #[inline]
    pub fn pump(&mut self, fabrics: &mut [FabricSlot]) -> usize {
        let (mut frames, mut is_backed_up) = (0, false);
        self.single_below = 0;
        for each in self.subscriptions.iter_mut().filter(|each| each.is_started) {
            let fabric = &mut *fabrics[each.link.fabric].fabric;
            let sent = pump(
                fabric,
                each.link.id,
                &mut each.cursor,
                (&self.log, &self.topics),
                &self.publication.row,
            );
            let is_caught_up = each.cursor.is_caught_up(&self.log);
            if sent > 0 || is_caught_up {
                each.sent_until = each.cursor.at().sequence;
            }
            frames += sent;
            is_backed_up |= !is_caught_up;
        }
        self.is_backed_up = is_backed_up;
        let is_coalescing = |each: &SubscriberCursor| {
            !each.cursor.is_caught_up(&self.log)
                && fabrics[each.link.fabric].fabric.is_coalescing(each.link.id)
        };
        self.backoff
            .note(is_backed_up && self.subscriptions.iter().all(is_coalescing));
        frames
    }

    /// Returns how far its subscriber had got, if that was lost.
    pub fn remove(&mut self, connection: usize) -> Option<u64> {
        self.single_below = 0;
        let is_it = |each: &SubscriberCursor| each.connection == connection;
        let index = self.subscriptions.iter().position(is_it)?;
        let (SubscriberCursor { id, cursor, .. }, key) =
            (self.subscriptions.swap_remove(index), connection as u64);
        if let Some(next) = self.publication.progress_of(key) {
            let confirmed = self.saved.save(id, cursor, next);
            self.lost_at = Some(Instant::now());
            self.publication.hear(key, confirmed);
        }
        let confirmed = self.publication.progress_of(key);
        self.publication.remove(key);
        confirmed
    }
}

impl Network {
    /// Drives the network after a message that took the fast path, which reads no clock. Without
    /// a progress thread, nothing else would get to the timers of a thread that has few messages.
    #[inline]
    pub fn turn_after_fast_path(&mut self, is_due: bool) {
        if is_due {
            self.turn();
        } else {
            self.turn_occasionally();
        }
    }

    /// Takes completions after a message of the stream has asked for that on the fast path.
    #[inline]
    pub fn reap(&mut self, stream: usize) {
        let is_done = match &mut self.streams[stream].subscriptions[..] {
            // SAFETY: the link is not closed, we have the network, and its fabrics are not borrowed.
            [only] => (only.fast_path.as_mut()).is_some_and(|it| unsafe { it.reap() }),
            _ => false,
        };
        self.turn_after_fast_path(!is_done);
    }

    /// Starts a stream, and returns its key and port.
    pub fn open_stream(
        &mut self,
        publication: &Arc<SharedPublication>,
        address: &Address,
        downstreams: &Downstreams,
    ) -> Result<(usize, u16)> {
        let mut log = Log::new(address.options.ring, 0);
        log.prefault();
        let key = self.streams.insert(OutboundStream {
            log,
            has_regions: false,
            stall: Stall::default(),
            topics: Topics::default(),
            subscriptions: Vec::new(),
            single_below: 0,
            is_backed_up: false,
            backoff: ClaimBackoff::default(),
            listening: None,
            dials: Vec::new(),
            node: Arc::clone(&publication.node),
            broadcast: None,
            group_row: None,
            publication: Arc::clone(publication),
            lost_at: None,
            saved: Box::default(),
            next_sample: Instant::now(),
        });
        let port = self.connect_stream(key, address, downstreams);
        Ok((key, port.inspect_err(|_| self.remove_stream(key))?))
    }

    /// Listens or dials, and returns the port.
    fn connect_stream(&mut self, key: usize, address: &Address, to: &Downstreams) -> Result<u16> {
        if !to.all.is_empty() {
            (to.all.iter()).try_for_each(|downstream| self.dial_subscriber(key, downstream))?;
            return Ok(address.socket.port());
        }
        let (attempt, port) = self.listen(Owner::Stream(key), address, ServiceId::Stream)?;
        self.streams[key].listening = Some(attempt);
        self.start_broadcast(key, attempt);
        Ok(port)
    }

    pub fn remove_stream(&mut self, key: usize) {
        let listening = self.streams[key].listening.take();
        self.cancel(listening);
        self.streams[key].publication.close();
        self.close_all_of(Owner::Stream(key));
        for dial in self.streams.remove(key).dials {
            self.remove_dial(dial);
        }
    }

    /// Admits a subscriber that has dialled, if the node lets it in.
    pub fn screen_subscriber(
        &mut self,
        stream: usize,
        key: usize,
        hello: Hello,
    ) -> Result<Answer, Answer> {
        let OutboundStream {
            node,
            subscriptions,
            ..
        } = &self.streams[stream];
        if let Purpose::Publish { .. } = hello.purpose {
            let reason = format!("a publisher listens at this address; {BOTH_ENDS}");
            return Err(Answer::Refused(reason));
        } else if subscriptions.len() >= node.address.options.peers {
            return Err(too_many_peers(node.address.options.peers));
        }
        node.screen(&self.connections[key].peer(Role::Subscriber, None), &hello)?;
        self.admit_subscriber(stream, key, &hello.purpose)
    }

    pub fn admit_subscriber(
        &mut self,
        stream: usize,
        key: usize,
        purpose: &Purpose,
    ) -> Result<Answer, Answer> {
        self.set_timer(Instant::now());
        let (stream, connection) = (&mut self.streams[stream], &mut self.connections[key]);
        let Purpose::Subscribe {
            id,
            patterns,
            age,
            resume,
            may_drop,
            from_oldest,
            ..
        } = purpose
        else {
            return Err(Answer::Absent("there is no server at this address".into()));
        };
        let peer = connection.peer(Role::Subscriber, None);
        let head = stream.log.head().sequence;
        let resume = resume.filter(|(_, next)| !is_before(head, *next));
        let tail = stream.log.tail();
        let start = match (stream.publication).start(*age, resume, tail.position == 0) {
            Start::Live if *from_oldest => Start::At(tail.sequence),
            start => start,
        };
        let old = stream.publication.key_of(*id).map(|old| old as usize);
        let is_old = |each: &&SubscriberCursor| Some(each.connection) == old;
        let present = old.and_then(|_| Some(&stream.subscriptions.iter().find(is_old)?.cursor));
        let (log, filter) = ((&stream.log, &stream.topics), Filter::new(patterns));
        let Admitted {
            next,
            owed,
            mut cursor,
        } = stream.saved.admit(log, *id, start, filter, present);
        cursor.may_drop = *may_drop;
        (stream.publication).admit(key as u64, *id, peer.clone(), [owed, cursor.at().sequence]);
        stream.subscriptions.push(SubscriberCursor {
            id: *id,
            connection: key,
            link: connection.link,
            cursor,
            is_started: false,
            fast_path: None,
            sent_until: next,
        });
        stream.publication.excuse_if(*may_drop, key as u64);
        stream.single_below = 0;
        stream.log.note_join();
        if *may_drop {
            stream.copy_regions(&self.pool);
        }
        (connection.state, connection.deadline) = (ConnectionState::Subscribed, None);
        let (name, row) = (stream.publication.name(), connection.row.clone());
        connection.presence = Some(ConnectedPeer::new(&stream.node, &name, peer, row));
        let info = stream.publication.info;
        // The subscriber has found its last connection broken before we have.
        old.into_iter().for_each(|old| self.close(old, None));
        Ok(Answer::Stream { info, next })
    }

    /// Lets messages flow to a subscriber, if that is what this connection is and our handshake
    /// message has gone.
    pub fn start_subscription(&mut self, key: usize) {
        let connection = &self.connections[key];
        if let (Some(Owner::Stream(stream)), None) = (connection.owner, &connection.handshake) {
            let stream = &mut self.streams[stream];
            for each in stream
                .subscriptions
                .iter_mut()
                .filter(|each| each.connection == key)
            {
                let fabric = &mut self.fabrics[each.link.fabric].fabric;
                fabric.admit(each.link.id, false);
                each.fast_path = fabric.fast_path(each.link.id);
                (each.is_started, stream.is_backed_up) = (true, true);
            }
        }
    }

    pub fn sample_streams(&mut self, now: Instant) {
        for (_, stream) in self
            .streams
            .iter_mut()
            .filter(|(_, s)| !s.subscriptions.is_empty())
        {
            if now >= stream.next_sample {
                stream.next_sample = crate::runtime::clock::in_step(now, LAG_PERIOD);
                stream.sample_members(&mut self.fabrics);
                for each in &stream.subscriptions {
                    if let Some(presence) = &mut self.connections[each.connection].presence {
                        presence.sample_lag(each.sent_until, stream.log.head().sequence);
                    }
                }
            }
            self.next_timer =
                crate::runtime::clock::earlier(self.next_timer, Some(stream.next_sample));
        }
    }

    /// The subscribers whose hosts do not have everything yet.
    pub fn undrained(&mut self, stream: usize) -> impl Iterator<Item = &SubscriberCursor> {
        let (stream, fabrics) = (&self.streams[stream], &mut self.fabrics);
        stream.subscriptions.iter().filter(move |each| {
            !each.cursor.is_caught_up(&stream.log)
                || !fabrics[each.link.fabric].fabric.is_drained(each.link.id)
        })
    }
}
