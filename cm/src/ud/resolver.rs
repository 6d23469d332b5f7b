//! Asking one listener which QP to send to.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use verbus_proto::sidr;
use verbus_proto::wire::handshake::RejectReason;

use super::qp::{QpSource, UdDestination};
use crate::config::Config;
use crate::device::{self, ROUTE_RETRY, RouteCache, RouteRequest};
use crate::error::{Error, ErrorKind, Result, check_not_loopback, failed, lost};
use crate::raw::{EventChannel, EventKind, Id, PortSpace, Rejection, UdAddress};

/// A listener's answer.
pub struct Resolved {
    /// Its QP.
    pub destination: UdDestination,
    /// The number that it gave to [`SidrRequest::answer`](super::SidrRequest::answer).
    pub key: u64,
    /// Set if the two ports have different MTUs.
    pub warning: Option<Error>,
}

/// One attempt to find a listener's QP. It has no timeout: drop it to give up.
pub struct Resolver<S> {
    id: Id,
    channel: Arc<EventChannel>,
    source: S,
    routes: Arc<RouteCache>,
    route: Option<RouteRequest>,
    to: SocketAddr,
    service_id: u16,
    config: Config,
    polled_at: Instant,
    has_started: bool,
}

impl<S: QpSource> Resolver<S> {
    /// Starts to ask the listener at `to` about `service_id`.
    pub fn new(
        to: SocketAddr,
        service_id: u16,
        config: Config,
        routes: Arc<RouteCache>,
        source: S,
    ) -> Result<Self> {
        check_not_loopback(to.ip())?;
        let channel = EventChannel::new().map_err(failed)?;
        Ok(Self {
            id: device::dialling_id(&channel, PortSpace::Udp, to, &config)?,
            channel,
            source,
            routes,
            route: None,
            to,
            service_id,
            config,
            polled_at: Instant::now(),
            has_started: false,
        })
    }

    /// Does what is due, and returns the outcome once there is one.
    pub fn poll(&mut self, now: Instant) -> Option<Result<Resolved>> {
        self.polled_at = now;
        self.advance(now).transpose()
    }

    /// When to poll, even if the descriptor is not readable.
    pub fn deadline(&self) -> Option<Instant> {
        let is_waiting = self.route.as_ref().is_some_and(RouteRequest::is_waiting);
        is_waiting.then(|| self.polled_at + ROUTE_RETRY)
    }

    fn advance(&mut self, now: Instant) -> Result<Option<Resolved>> {
        let (id, config) = (&self.id, &self.config);
        if !std::mem::replace(&mut self.has_started, true) {
            device::resolve_address(id, PortSpace::Udp, self.to, config)?;
        }
        while let Some(event) = self.channel.next_event().map_err(failed)? {
            // The listener answered, so the route is good whatever it said.
            let is_answer = matches!(event.kind, EventKind::Found(..) | EventKind::Rejected(..));
            self.route.take_if(|_| is_answer);
            match event.kind {
                EventKind::AddressResolved => {
                    self.source.qp_for(id)?;
                    self.route = Some(RouteRequest::new(&self.routes, id, self.to, config, now));
                }
                EventKind::RouteResolved => {
                    self.route.iter_mut().for_each(|it| it.finish(id, now));
                    (id.ask_for_qp(&sidr::question(self.service_id))).map_err(failed)?;
                }
                EventKind::Found(found, answer) => return self.found(found, &answer).map(Some),
                EventKind::Rejected(rejection, data) => return Err(refusal(rejection, &data)),
                EventKind::Failed(cause) => return Err(failed(cause)),
                EventKind::DeviceRemoved => return Err(lost("the RDMA device was removed")),
                _ => {}
            }
        }
        if let Some(route) = &mut self.route {
            route.start(id, u32::MAX, config, now)?;
        }
        Ok(None)
    }

    fn found(&self, found: UdAddress, answer: &[u8]) -> Result<Resolved> {
        let answer = sidr::read_answer(answer);
        let (their_mtu, key) = answer.map_err(|why| Error::new(ErrorKind::Protocol, why))?;
        let from = self.source.qp_for(&self.id)?;
        let our_mtu = from.query_port()?.mtu as usize;
        let path_mtu = (self.id.route()).map_or(our_mtu, |route| route.mtu() as usize);
        let mtu = our_mtu.min(their_mtu).min(path_mtu);
        let warning = (our_mtu != their_mtu).then(|| {
            let message = format!(
                "the RDMA MTU is {our_mtu} here and {their_mtu} at the listener, so packets hold \
                 {mtu} bytes; give both interfaces the same MTU"
            );
            Error::new(ErrorKind::Unsupported, message)
        });
        let local = self.id.local_address().map(|local| local.ip().to_string());
        let destination = UdDestination {
            to: from.remote_qp(found)?,
            mtu,
            local: format!("{}/qp{}", local.unwrap_or_default(), from.qp().number()),
            remote: self.to.to_string(),
            from,
        };
        Ok(Resolved {
            destination,
            key,
            warning,
        })
    }
}

/// An attempt that got no answer may have had a stale route.
impl<S> Drop for Resolver<S> {
    fn drop(&mut self) {
        if let (Some(route), Some(_)) = (&self.route, self.id.route()) {
            route.invalidate();
        }
    }
}

impl<S> AsFd for Resolver<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn refusal(rejection: Rejection, data: &[u8]) -> Error {
    match (rejection, sidr::read_refusal(data)) {
        (Rejection::NoListener, _) => Error::new(
            ErrorKind::Unreachable,
            "nothing listens for datagrams on that port; both ends must use rdma+ud://",
        ),
        (_, Some(RejectReason::Absent(reason))) => Error::new(ErrorKind::Unreachable, reason),
        (_, Some(RejectReason::Refused(reason))) => Error::new(
            ErrorKind::Refused,
            format!("the listener refused: {reason}"),
        ),
        // Ours give a reason, so this is from the kernel, whose backlog is full.
        (Rejection::Refused, None) => {
            Error::new(ErrorKind::Unreachable, verbus_proto::half_open::BUSY)
        }
        (_, None) => Error::new(ErrorKind::Refused, rejection.to_string()),
    }
}
