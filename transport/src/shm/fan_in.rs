//! `?listen=subscriber` in shared memory: publishers dial, and the subscriber listens.
//!
//! Only the opening differs. The subscriber answers a publisher's hello with what it wants, and
//! from there both ends do as if the subscriber had dialled.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use verbus_proto::stream::Control;
use verbus_proto::wire::handshake::{Answer, Hello, Purpose};

use super::acceptor::{AcceptHandler, Acceptor, failure_answer};
use super::connector::{ConnectHandler, ConnectorHandle, start_connector};
use super::publisher::{self, PublisherHandler, ReaderSlot};
use super::subscriber::{Attached, SubscriberHandler, Ticket};
use crate::config::Address;
use crate::error::{Error, ErrorKind, Result, protocol};
use crate::events::{Peer, Role};
use crate::runtime::Runtime;
use crate::runtime::control::TaskHandle;
use crate::runtime::discovery::{DiscoveryDir, LocalSocket};
use crate::state::downstream::{BOTH_ENDS, Downstream, START_ONE};
use crate::state::node::{NodeState, refusal};
use crate::state::peer::LAG_PERIOD;
use crate::util::random_id;

/// How the socket of a name's subscriber starts.
pub(super) fn socket_prefix(address: &Address) -> String {
    format!("{}@sub.", address.name)
}

/// Fails if an endpoint in `role` listens under `prefix`, since it and we would never meet.
pub(super) fn check_none(node: &NodeState, role: Role, prefix: &str) -> Result<()> {
    let directory = node.discovery_dir()?;
    match (directory.list(prefix).iter()).any(|name| LocalSocket::is_live(&directory, name)) {
        true => Err(Error::new(
            ErrorKind::InUse,
            format!("a {role} listens on this name"),
        )),
        false => Ok(()),
    }
}

/// Accepts publishers until the task is dropped.
pub(super) fn listen(runtime: &Runtime, subscriber: SubscriberHandler) -> Result<TaskHandle> {
    let node = Arc::clone(subscriber.node());
    check_none(
        &node,
        Role::Publisher,
        &publisher::socket_prefix(&node.address),
    )?;
    let (prefix, handler) = (socket_prefix(&node.address), Listening(subscriber));
    let acceptor = Acceptor::open(&node, prefix, random_id(), handler)?;
    if acceptor.has_duplicate() {
        let message = "another subscriber listens on this name; give each its own, and list them all at the publishers";
        return Err(Error::new(ErrorKind::InUse, message));
    }
    Ok(runtime.control.spawn(acceptor))
}

struct Listening(SubscriberHandler);

/// A publisher that we have admitted.
struct Admitted {
    /// Until it answers.
    asked: Option<(Ticket, Peer)>,
    attached: Option<Attached>,
}

impl AcceptHandler for Listening {
    const PEER: Role = Role::Publisher;
    type Accepted = Admitted;

    fn admit(
        &mut self,
        connection: &LocalSocket,
        peer: Peer,
        hello: Hello,
        _: Vec<OwnedFd>,
    ) -> Result<Admitted, Answer> {
        if !matches!(hello.purpose, Purpose::Publish { .. }) {
            return Err(Answer::Refused(format!(
                "this is a subscriber; {BOTH_ENDS}"
            )));
        }
        let encode = |node: &NodeState, it| node.acceptance(&Answer::Subscriber(Box::new(it)));
        let asked = self.0.ask(connection, true, encode);
        let asked = asked.map_err(|cause| failure_answer("send the handshake", cause))?;
        Ok(Admitted {
            asked: Some((asked, peer)),
            attached: None,
        })
    }

    fn hear(
        &mut self,
        admitted: &mut Admitted,
        connection: &LocalSocket,
        bytes: &[u8],
        files: Vec<OwnedFd>,
    ) -> bool {
        let (Some((asked, peer)), Ok(answer)) = (admitted.asked.take(), Answer::decode(bytes))
        else {
            return false;
        };
        let attached = self.0.accepted(asked, connection, peer, answer, files);
        admitted.attached = attached.inspect_err(|cause| self.0.warn(cause)).ok();
        admitted.attached.is_some()
    }

    fn hung_up(&mut self, admitted: Admitted) {
        (admitted.attached.into_iter()).for_each(|attached| self.0.hung_up(attached));
    }

    fn leave(connection: &LocalSocket) {
        SubscriberHandler::leave(connection);
    }
}

/// Keeps a publisher connected to the subscriber at one place.
pub(super) fn dial(
    runtime: &Runtime,
    publisher: PublisherHandler,
    downstream: &Arc<Downstream>,
) -> Result<ConnectorHandle> {
    let node = Arc::clone(&publisher.publication.node);
    let handler = Dialling {
        publisher,
        downstream: Arc::clone(downstream),
        has_warned: false,
    };
    start_connector(runtime, &node, socket_prefix(&downstream.address), handler)
}

struct Dialling {
    publisher: PublisherHandler,
    downstream: Arc<Downstream>,
    /// Whether it has said that nobody listens. Each such failure has the directory read again.
    has_warned: bool,
}

impl ConnectHandler for Dialling {
    const PEER: Role = Role::Subscriber;
    const SAMPLE_PERIOD: Duration = LAG_PERIOD;
    type Requested = ();
    type Connected = ReaderSlot;

    fn send_hello(&mut self, _: &str, connection: &LocalSocket) -> Result<()> {
        let (node, id) = (&self.publisher.publication.node, self.downstream.id);
        let sent = connection.send(&node.hello(Purpose::Publish { id }).encode(), &[]);
        sent.map_err(|cause| Error::io("send the handshake", cause))
    }

    fn accepted(
        &mut self,
        (): (),
        connection: &LocalSocket,
        peer: Peer,
        answer: Answer,
        files: Vec<OwnedFd>,
    ) -> Result<ReaderSlot> {
        let Answer::Subscriber(purpose) = answer else {
            return Err(protocol("the peer is not a subscriber"));
        };
        self.has_warned = false;
        let from_oldest = matches!(
            *purpose,
            Purpose::Subscribe {
                from_oldest: true,
                ..
            }
        );
        let owed = (self
            .downstream
            .resume(&self.publisher.publication, from_oldest))
        .unwrap_or(0);
        self.downstream.admit(&purpose);
        let reader = self
            .publisher
            .grant(connection, peer, *purpose, files, Some(owed));
        let reader = reader.map_err(|answer| refusal(&answer).expect("it is no acceptance"))?;
        self.downstream.gauge_progress(reader.gauge());
        Ok(reader)
    }

    fn hear(&mut self, reader: &mut ReaderSlot, bytes: &[u8], _: Vec<OwnedFd>) -> bool {
        Control::all_in(bytes).for_each(|control| self.downstream.hear(control));
        reader.hear(bytes);
        self.publisher.publication.node.wakeup.wake();
        true
    }

    fn tick(&mut self) {
        self.publisher.tick();
    }

    fn sample(&mut self, reader: &mut ReaderSlot) {
        self.publisher.sample(reader);
    }

    fn hung_up(&mut self, reader: ReaderSlot) {
        self.downstream.hung_up(reader.next());
    }

    fn found_none(&mut self, _: &DiscoveryDir) -> Option<Error> {
        let nobody = || {
            Error::new(
                ErrorKind::Unreachable,
                format!("nobody listens; {START_ONE}"),
            )
        };
        (!std::mem::replace(&mut self.has_warned, true)).then(nobody)
    }
}
