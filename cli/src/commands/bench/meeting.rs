//! How the ends find each other.
//!
//! A ping-pong needs a second stream, from the client. On shared memory it has the name with
//! `.back` added, and on a group the next port up. Elsewhere the client listens on a free port of
//! the local address from which it reached the server, and says so in its plan. The plan goes as a
//! request, or on a group as the first message of that second stream.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use verbus::{Codec, Context, ErrorKind, Event, Item, Node, Publisher, Schema, Subscriber};

use super::plan::{PLAN, Plan};
use crate::address::{self, with_option, with_place};
use crate::session::Session;
use crate::status::{Failure, Result};

pub const PLAN_NAME: &str = "bench.plan";
pub const ECHO_NAME: &str = "bench.echo";
pub const SEAT_TOPIC: &str = "bench.seat";
pub const WARMUP_TOPIC: &str = "bench.warmup";
pub const DATA_TOPIC: &str = "bench.data";
pub const ALL_TOPICS: &str = "bench.*";

/// The most of an `shm://` address that leaves room for the suffix.
const SHM_KEPT_LEN: usize = "shm://".len() + 43;

/// The address of the client's stream, with the options of the server's.
fn way_back(address: &str, socket: Option<SocketAddr>) -> Result<String> {
    let (place, scheme) = (address::place(address), address::scheme(address));
    let next_port = |place: &str| {
        let (host, port) = place.rsplit_once(':')?;
        Some(format!(
            "{host}:{}",
            port.parse::<u16>().ok()?.checked_add(1)?
        ))
    };
    let no_port = || Failure::usage(format!("{place}: `bench` needs the next port up as well"));
    if scheme == "shm" {
        let kept: String = place.chars().take(SHM_KEPT_LEN).collect();
        Ok(with_place(address, &format!("{kept}.back")))
    } else if address::is_group(address) {
        let back = with_place(address, &next_port(place).ok_or_else(no_port)?);
        match address::option(address, "b") {
            Some(second) => Ok(with_option(
                &back,
                "b",
                next_port(second).ok_or_else(no_port)?,
            )),
            None => Ok(back),
        }
    } else {
        let socket = socket.ok_or_else(|| Failure::new("the client named no way back"))?;
        Ok(with_place(address, &format!("{scheme}://{socket}")))
    }
}

pub fn open_way_back(address: &str, socket: Option<SocketAddr>) -> Result<Node> {
    Ok(Context::new()?.node(&way_back(address, socket)?)?)
}

/// The IP address in one end of a connection: `IP:PORT`, or `IP/qpN`.
fn ip_in(end: &str) -> Option<IpAddr> {
    let end = end.split('/').next()?;
    let socket = end.parse::<SocketAddr>().map(|socket| socket.ip());
    socket.or_else(|_| end.parse()).ok()
}

/// The client's stream. Dropping it breaks the stream off, so a failure does not pass for an end.
pub struct Outbound {
    pub node: Node,
    pub pings: Publisher,
}

impl Outbound {
    fn open(address: &str, socket: Option<SocketAddr>) -> Result<Self> {
        let node = open_way_back(address, socket)?;
        let pings = node.publisher(DATA_TOPIC)?;
        Ok(Self { node, pings })
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        let _ = self.node.abort();
    }
}

/// Gives the server the plan. Returns the client's stream if that took one, or `needs_stream`.
pub fn propose(
    session: &Session,
    address: &str,
    mut plan: Plan,
    needs_stream: bool,
) -> Result<Option<Outbound>> {
    let failed = |cause: &dyn std::fmt::Display| {
        Failure::new(format!("{}: cannot start: {cause}", session.node.address()))
    };
    if address::is_group(address) {
        let outbound = Outbound::open(address, None)?;
        let mut plans = outbound.node.typed_publisher(PLAN_NAME, PLAN)?;
        session.wait_for_subscribers(&plans, 1)?;
        plans.send(&plan).map_err(|cause| failed(&cause))?;
        return Ok(Some(outbound));
    }
    let mut client = session.node.client(PLAN_NAME)?;
    let (since, mut local) = (Instant::now(), None);
    while local.is_none() {
        if let Err(cause) = client.wait_for_server(Duration::from_millis(100)) {
            if cause.kind() != ErrorKind::TimedOut {
                return Err(failed(&cause));
            }
            session.time_left(since, || "`bench --role server`".into())?;
        }
        session.attend_with(|event| {
            if let Event::PeerUp(server) = event {
                local = Some(server.local.clone());
            }
        })?;
    }
    let ip = local.as_deref().and_then(ip_in);
    let outbound = needs_stream.then(|| Outbound::open(address, ip.map(|ip| (ip, 0).into())));
    let outbound = outbound.transpose()?;
    plan.way_back = outbound.as_ref().and_then(|outbound| {
        let listening = outbound.node.address();
        listening.split_once("://")?.1.parse().ok()
    });
    let answer = client.call_typed(PLAN, &plan, session.timeout);
    answer.map_err(|cause| failed(&cause))?;
    Ok(outbound)
}

/// Takes the first plan, and waits until all its clients subscribe. On a group, also returns the
/// subscriber that the plan came to.
pub fn await_clients(
    session: &Session,
    address: &str,
    publisher: &Publisher,
) -> Result<(Plan, Option<Subscriber>)> {
    let check = |plan: Plan| {
        plan.check()?;
        plan.check_fits(&session.node).map(|()| plan)
    };
    if address::is_group(address) {
        let mut inbound = open_way_back(address, None)?.subscriber(ALL_TOPICS)?;
        session.announce();
        let plan = check(first_message(session, &mut inbound, PLAN, "a client")?)?;
        session.wait_for_subscribers(publisher, plan.subscribers)?;
        return Ok((plan, Some(inbound)));
    }
    let mut plans = session.node.server(PLAN_NAME)?;
    session.announce();
    let (since, mut first) = (Instant::now(), None);
    loop {
        plans.poll(16, |request, reply| {
            match request.decode(PLAN).map_err(Failure::new).and_then(check) {
                Ok(plan) => {
                    first.get_or_insert(plan);
                    let _ = reply.send(&[]);
                }
                Err(failure) => reply.fail(&failure.to_string()),
            }
        });
        session.attend()?;
        if let Some(plan) = first.filter(|plan: &Plan| publisher.subscribers() >= plan.subscribers)
        {
            session.wait_for_subscribers(publisher, plan.subscribers)?;
            return Ok((plan, None));
        }
        let left = session.time_left(since, || "`bench --role client`".into())?;
        session.pause(&[&plans], left.min(Duration::from_millis(100)));
    }
}

/// Takes one message from `sender`, and no more.
pub fn first_message<T, C>(
    session: &Session,
    subscriber: &mut Subscriber,
    schema: Schema<T, C>,
    sender: &str,
) -> Result<T>
where
    C: for<'a> Codec<T, Decoded<'a> = T>,
{
    let (since, mut first) = (Instant::now(), None);
    loop {
        subscriber.poll(1, |item| {
            first = Some(match item {
                Item::Message(message) => message.decode(schema).map_err(|cause| {
                    format!("{sender} is of another version, or busy with another run: {cause}")
                }),
                _ => Err(format!("{sender} stopped before the start")),
            });
        });
        if let Some(first) = first.take() {
            let address = session.node.address();
            return first.map_err(|why| Failure::new(format!("{address}: {why}")));
        }
        session.wait(&[&*subscriber], session.time_left(since, || sender.into())?)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_back_keeps_the_fabric_and_its_options() {
        let back = |address| way_back(address, "[::1]:9".parse().ok()).unwrap();
        assert_eq!(back("shm://a/?ring=4MiB"), "shm://a.back?ring=4MiB");
        assert_eq!(back("RDMA+ud://h:7?inline=0"), "rdma+ud://[::1]:9?inline=0");
        assert_eq!(
            back("udp://239.1.1.1:7?b=239.2.2.2:3"),
            "udp://239.1.1.1:8?b=239.2.2.2:3&b=239.2.2.2:4"
        );
        assert!(way_back("udp://239.1.1.1:65535", None).is_err());
    }

    #[test]
    fn each_fabric_s_form_of_an_end_yields_its_ip_address() {
        for end in ["[fd00::2]:41", "fd00::2/qp17"] {
            assert_eq!(ip_in(end), "fd00::2".parse().ok());
        }
        assert_eq!(ip_in("pid 7"), None);
    }
}
