//! A link's handshake: the proofs of the key if there is one, then the hello and its answer.

use verbus_proto::stream::Control;
use verbus_proto::wire::handshake::{Answer, AuthStep, Hello};
use verbus_proto::wire::key::Exchange;

use super::Network;
use super::connection::ConnectionState;
use super::half_open::LONG_HANDSHAKE;
use super::turn::Owner;
use crate::config::keys;
use crate::error::{Error, ErrorKind, Result, protocol};
use crate::link::Frame;
use crate::state::node::refusal;

const NEEDS_KEY: &str = "the listener needs a key; give the same one with `key_file` or `key_env`";
const HAS_NO_KEY: &str = "the listener has no key to prove; give both ends one, or neither";

impl Network {
    /// Takes a frame of a connection that no handle reads.
    #[cold]
    pub fn receive_internal(&mut self, key: usize, mut frame: Frame) {
        if self.unpark(key) {
            return self.queue_frame(key, frame);
        }
        let connection = &mut self.connections[key];
        let ConnectionState::Handshake(incoming) = &mut connection.state else {
            if let (ConnectionState::Subscribed, Some(Owner::Stream(stream))) =
                (&connection.state, connection.owner)
            {
                for control in Control::all_in(frame.bytes()) {
                    self.streams[stream].publication.hear(key as u64, control);
                    self.downstream_of(key).inspect(|it| it.hear(control));
                }
                if let Err(fault) = self.take_changes(stream, key, frame.bytes()) {
                    self.release(key, frame);
                    return self.give_up(key, protocol(fault));
                }
            }
            return self.release(key, frame);
        };
        let (handshake, len) = (incoming.take(&mut frame), incoming.len_taken);
        let is_spent = frame.range.is_empty();
        connection.inbox.push_back(frame);
        match (handshake, connection.owner) {
            (Ok(Some(bytes)), Some(Owner::Dial(dial))) => self.hear_listener(dial, key, &bytes),
            (Ok(Some(bytes)), Some(owner)) => self.hear_dialler(owner, key, &bytes),
            (Err(cause), _) => self.give_up(key, protocol(cause)),
            (_, None | Some(Owner::Dial(_))) => {}
            // A step fits in any frame, so nothing is put together for one who may lack the key.
            (Ok(None), Some(owner)) if self.awaits_proof(owner, key) => {
                self.refuse(owner, key, &Answer::Refused(NEEDS_KEY.into()));
            }
            (Ok(None), _) if len > LONG_HANDSHAKE => self.admit_long_handshake(key),
            (Ok(None), _) => {}
        }
        // What follows the handshake message in its frame is the handle's. An empty frame would
        // hold a credit.
        let connection = self.connections.get_mut(key);
        let unwanted = connection.filter(|held| is_spent || !held.is_open());
        if let Some(frame) = unwanted.and_then(|connection| connection.inbox.pop_front()) {
            self.release(key, frame);
        }
    }

    fn exchange(&mut self, key: usize) -> &mut Option<Exchange> {
        match &mut self.connections[key].state {
            ConnectionState::Handshake(incoming) => &mut incoming.exchange,
            _ => unreachable!("asked only during the handshake"),
        }
    }

    /// Whether our end has a key that the peer has yet to prove.
    fn awaits_proof(&mut self, owner: Owner, key: usize) -> bool {
        self.node_of(owner).key.is_some()
            && !self.exchange(key).as_ref().is_some_and(Exchange::is_proved)
    }

    /// Opens the handshake on a link that we have dialled, and will stay on.
    pub fn open_handshake(&mut self, dial: usize, key: usize) {
        let Some(shared) = &self.dials[dial].node.key else {
            return self.send_hello(dial, key);
        };
        match keys::nonce().map(|nonce| Exchange::dial(shared, nonce)) {
            Ok((exchange, step)) => {
                *self.exchange(key) = Some(exchange);
                self.send_handshake(key, step.encode());
            }
            Err(cause) => self.give_up(key, cause),
        }
    }

    fn hear_listener(&mut self, dial: usize, key: usize, bytes: &[u8]) {
        if let Err(cause) = self.follow_listener(dial, key, bytes) {
            self.dial_failed(dial, cause);
            self.close(key, None);
        }
    }

    fn follow_listener(&mut self, dial: usize, key: usize, bytes: &[u8]) -> Result<()> {
        if self.take_ticket(dial, key, bytes)? {
            return Ok(());
        }
        let exchange = self.exchange(key).as_mut();
        let Some(exchange) = exchange.filter(|exchange| !exchange.is_proved()) else {
            let (answer, name) = Answer::decode_named(bytes).map_err(protocol)?;
            self.connections[key].name = name;
            return self.take_accept(dial, key, answer);
        };
        let refused = |reason: String| Error::new(ErrorKind::Refused, reason);
        let Some(step) = AuthStep::decode(bytes).map_err(protocol)? else {
            let answer = Answer::decode(bytes).map_err(protocol)?;
            return Err(refusal(&answer).unwrap_or_else(|| refused(HAS_NO_KEY.into())));
        };
        let next = exchange.take(step).map_err(|e| refused(e.to_string()))?;
        // Patterns and private data go only to a listener that has proved itself.
        match next {
            Some(step) => self.send_handshake(key, step.encode()),
            None => self.send_hello(dial, key),
        }
        Ok(())
    }

    fn send_hello(&mut self, dial: usize, key: usize) {
        if let Some(intake) = self.intake_of(Some(Owner::Dial(dial))) {
            self.track_changes(intake, key);
        }
        self.send_handshake(key, self.hello(dial).encode());
    }

    fn hear_dialler(&mut self, owner: Owner, key: usize, bytes: &[u8]) {
        if let (Owner::Intake(intake), Some(id)) = (owner, self.connections[key].publisher) {
            return self.hear_publisher(intake, key, id, bytes);
        } else if self.offer_ticket(owner, key, bytes) {
            return;
        }
        let answered = match AuthStep::decode(bytes) {
            Ok(Some(step)) => self.answer_step(owner, key, step),
            Ok(None) => self.answer_hello(owner, key, bytes),
            Err(cause) => Err(Answer::Refused(cause.to_string())),
        };
        if let Err(answer) = answered {
            self.refuse(owner, key, &answer);
        }
    }

    fn answer_step(&mut self, owner: Owner, key: usize, step: AuthStep) -> Result<(), Answer> {
        let shared = self.node_of(owner).key.clone();
        let shared = shared.ok_or_else(|| Answer::Refused(HAS_NO_KEY.into()))?;
        let exchange = match self.exchange(key) {
            Some(exchange) => exchange,
            unstarted => {
                let nonce = keys::nonce().map_err(|cause| Answer::Absent(cause.to_string()))?;
                unstarted.insert(Exchange::listen(&shared, nonce))
            }
        };
        let next = exchange.take(step);
        if let Some(next) = next.map_err(|cause| Answer::Refused(cause.to_string()))? {
            self.send_handshake(key, next.encode());
        }
        Ok(())
    }

    fn answer_hello(&mut self, owner: Owner, key: usize, bytes: &[u8]) -> Result<(), Answer> {
        if self.awaits_proof(owner, key) {
            return Err(Answer::Refused(NEEDS_KEY.into()));
        }
        let hello = Hello::decode(bytes).map_err(|cause| Answer::Refused(cause.to_string()))?;
        self.connections[key].name = hello.name.clone();
        let answer = match owner {
            Owner::Stream(stream) => self.screen_subscriber(stream, key, hello),
            Owner::Intake(intake) => self.admit_publisher(intake, key, hello),
            Owner::Lane(lane) => self.admit_client(lane, key, hello),
            Owner::Dial(_) => unreachable!("a dial gets answers"),
        }?;
        self.end_half_open(key);
        self.accept(owner, key, &answer);
        Ok(())
    }

    /// Sends an acceptance, and then whatever may follow it.
    pub fn accept(&mut self, owner: Owner, key: usize, answer: &Answer) {
        self.send_handshake(key, self.node_of(owner).acceptance(answer));
        self.start_subscription(key);
    }

    fn refuse(&mut self, owner: Owner, key: usize, answer: &Answer) {
        let node = self.node_of(owner);
        node.log_refusal(&self.connections[key].remote, answer);
        let linger = node.address.options.linger;
        self.send_handshake(key, answer.encode());
        self.close_when_drained(key, linger);
    }
}
