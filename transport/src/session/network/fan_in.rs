//! `?listen=subscriber` on a network: publishers dial, and the subscriber listens.
//!
//! Only the opening differs. The subscriber answers a publisher's hello with what it wants, and
//! from there both ends do as if the subscriber had dialled.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use verbus_proto::stream::owed_from_oldest;
use verbus_proto::wire::handshake::{Answer, Hello, Purpose};

use super::Network;
use super::dial::DialPurpose;
use super::intake::Upstream;
use super::turn::{Attempt, Owner};
use crate::config::{Address, PEERS_MAX};
use crate::error::{Error, ErrorKind, Result, protocol};
use crate::events::Role;
use crate::link::ServiceId;
use crate::state::downstream::{BOTH_ENDS, Downstream};
use crate::state::node::{refusal, too_many_peers};

/// How many publishers that have gone are remembered. An older one that returns goes on from what
/// we last confirmed to it, and the subscription drops the repeats.
const DEPARTED_MAX: usize = PEERS_MAX;

/// A subscriber's listen, and the publishers that have dialled it.
pub struct Listener {
    pub attempt: Attempt,
    /// By their ids, each with its connection if it has one.
    publishers: HashMap<u64, (Upstream, Option<usize>)>,
    connected: usize,
    /// Oldest first.
    departed: VecDeque<u64>,
}

/// The subscriber's end.
impl Network {
    /// Makes an intake listen, and returns the port.
    pub fn listen_for_publishers(&mut self, intake: usize, address: &Address) -> Result<u16> {
        // A publisher's service id, so that ends which differ on who listens meet, and say so.
        let (attempt, port) = self.listen(Owner::Intake(intake), address, ServiceId::Stream)?;
        self.intakes[intake].listener = Some(Listener {
            attempt,
            publishers: HashMap::new(),
            connected: 0,
            departed: VecDeque::new(),
        });
        Ok(port)
    }

    fn listener(&mut self, intake: usize) -> &mut Listener {
        let listener = self.intakes[intake].listener.as_mut();
        listener.expect("only an intake that listens owns connections")
    }

    pub fn admit_publisher(
        &mut self,
        intake: usize,
        key: usize,
        hello: Hello,
    ) -> Result<Answer, Answer> {
        let Purpose::Publish { id } = hello.purpose else {
            let reason = format!("a subscriber listens at this address; {BOTH_ENDS}");
            return Err(Answer::Refused(reason));
        };
        let node = Arc::clone(&self.intakes[intake].node);
        node.screen(&self.connections[key].peer(Role::Publisher, None), &hello)?;
        // The publisher has found its last connection broken before we have.
        if let Some(&(_, Some(old))) = self.listener(intake).publishers.get(&id) {
            let cause = Error::new(ErrorKind::PeerLost, "it has dialled again");
            self.link_down(self.connections[old].link, cause);
        }
        let (listener, peers_max) = (self.listener(intake), node.address.options.peers);
        if listener.connected >= peers_max {
            return Err(too_many_peers(peers_max));
        }
        listener.connected += 1;
        let known = listener.publishers.entry(id);
        let (upstream, connection) = known.or_insert_with(|| (Upstream::new(intake, 0), None));
        *connection = Some(key);
        let upstream = upstream.clone();
        self.connections[key].publisher = Some(id);
        self.track_changes(intake, key);
        let purpose = self.intakes[intake].purpose(&upstream, true);
        Ok(Answer::Subscriber(Box::new(purpose)))
    }

    /// Takes the answer of the admitted publisher `id` to what we asked of it.
    pub fn hear_publisher(&mut self, intake: usize, key: usize, id: u64, bytes: &[u8]) {
        let Ok(Answer::Stream { info, next }) = Answer::decode(bytes) else {
            return self.close(key, None);
        };
        self.end_half_open(key);
        let (upstream, _) = &self.listener(intake).publishers[&id];
        if upstream.resume.is_some() {
            // It follows itself, whichever run of the same program left last.
            self.intakes[intake].arrivals.note_departure(info);
        }
        let progress = self.open_session((intake, 0), key, info, next);
        if let Some((upstream, _)) = self.listener(intake).publishers.get_mut(&id) {
            upstream.resume = Some((info.id, progress));
        }
    }

    /// Notes that a connection is no longer a listening intake's.
    pub fn publisher_left(&mut self, intake: usize, key: usize) {
        let Some(id) = self.connections[key].publisher else {
            return;
        };
        let listener = self.listener(intake);
        listener.connected -= 1;
        listener.publishers.entry(id).and_modify(|it| it.1 = None);
        listener.departed.push_back(id);
        if listener.departed.len() > DEPARTED_MAX
            && let Some(oldest) = listener.departed.pop_front()
            && let Some((_, None)) = listener.publishers.get(&oldest)
        {
            listener.publishers.remove(&oldest);
        }
    }
}

/// The publisher's end.
impl Network {
    /// Keeps a stream connected to the subscriber at one place.
    pub fn dial_subscriber(&mut self, stream: usize, downstream: &Arc<Downstream>) -> Result<()> {
        let publication = Arc::clone(&self.streams[stream].publication);
        let (node, name, address) = (&publication.node, publication.name(), &downstream.address);
        let purpose = DialPurpose::Publish(stream, Arc::clone(downstream));
        let dial = self.start_dial(node, address, ServiceId::Stream, &name, purpose)?;
        self.streams[stream].dials.push(dial);
        Ok(())
    }

    /// Answers a subscriber that has accepted a dial. The connection becomes the stream's.
    pub fn serve_subscriber(
        &mut self,
        (dial, key): (usize, usize),
        (stream, downstream): (usize, &Downstream),
        mut purpose: Purpose,
    ) -> Result<()> {
        let publication = &self.streams[stream].publication;
        let Purpose::Subscribe {
            age,
            resume,
            from_oldest,
            ..
        } = &mut purpose
        else {
            return Err(protocol("the peer is not a subscriber"));
        };
        let oldest = self.streams[stream].log.tail().sequence;
        let inherited = match downstream.resume(publication, *from_oldest) {
            Some(next) if *from_oldest => Some(owed_from_oldest(Some(next), oldest)),
            next => next,
        };
        *resume = resume.or(inherited.map(|next| (publication.info.id, next)));
        *age = Duration::MAX;
        downstream.admit(&purpose);
        let answer = self.admit_subscriber(stream, key, &purpose);
        let answer = answer.map_err(|answer| refusal(&answer).expect("it is no acceptance"))?;
        let connection = &mut self.connections[key];
        (connection.owner, connection.dial) = (Some(Owner::Stream(stream)), Some(dial));
        self.accept(Owner::Stream(stream), key, &answer);
        Ok(())
    }

    /// The place that a stream's connection leads to, if the stream dialled it.
    pub fn downstream_of(&self, key: usize) -> Option<&Downstream> {
        match &self.dials[self.connections[key].dial?].purpose {
            DialPurpose::Publish(_, downstream) => Some(downstream),
            _ => None,
        }
    }

    /// Takes a subscriber's connection from its stream, and dials again if the stream dialled it.
    pub fn subscriber_left(&mut self, stream: usize, key: usize) {
        let confirmed = self.streams[stream].remove(key);
        if confirmed.is_some() && self.streams[stream].has_regions {
            self.streams[stream].copy_regions(&self.pool);
        }
        if let (Some(downstream), Some(dial)) =
            (self.downstream_of(key), self.connections[key].dial)
        {
            downstream.hung_up(confirmed);
            self.dial_again(dial);
        }
    }
}
