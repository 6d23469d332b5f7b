//! `get` and `put`: the server exposes one buffer, and the client moves it again and again.
//!
//! The CPU touches no byte meanwhile, so the destination is checked once, at the end.

use std::time::{Duration, Instant};

use verbus::{Access, Context, Region, Remote, Reply, Server, Token, Transfer};
use verbus_harness::results::Kind;
use verbus_harness::{Fault, fill, is_intact};

use super::client::{Measured, announce};
use super::handshake::ECHO_NAME;
use super::idle::{Idle, Needed};
use super::plan::Plan;
use crate::session::Session;
use crate::status::Result;

/// The client keeps this much in flight, as far as whole batches allow, and two at least.
const IN_FLIGHT_BYTES: usize = 16 << 20;
const IN_FLIGHT_TRANSFERS: usize = 128;

type Buffer = Region<Vec<u8>>;

/// The bytes to move if `is_source`, and otherwise room for them.
fn buffer(size: usize, is_source: bool) -> Result<Buffer> {
    let mut bytes = vec![0; size];
    fill(&mut bytes, size, is_source.into());
    Ok(Context::new()?.register(bytes))
}

/// Waits until nothing uses `buffer`, and checks that it has the source's bytes.
fn check(buffer: &Buffer, idle: &mut Idle<'_>) -> Result<(), Fault> {
    while !buffer.is_free() {
        idle.wait(&[], Duration::ZERO)?;
        buffer.wait(Duration::from_millis(10));
    }
    let is_source = |bytes: &[u8]| is_intact(bytes, bytes.len(), 1);
    (buffer.get().is_some_and(is_source).then_some(())).ok_or(Fault::Damaged)
}

/// Answers one request with the token, and the next, which ends the run, once the bytes are checked.
pub fn serve(mut idle: Idle<'_>, mut server: Server, plan: Plan) -> Result<()> {
    let mut buffer = buffer(plan.size, plan.kind == Kind::Get)?;
    idle.needs(Needed::SessionPeer);
    let first = next_request(&mut server, &mut idle, Duration::ZERO)?;
    let exposure = (first.remote()).expose_mut(buffer.span_mut(..)?, Access::ReadWrite)?;
    (first.send(&exposure.token().to_bytes())).map_err(|cause| idle.failure(cause))?;
    let last = next_request(&mut server, &mut idle, plan.warmup + plan.time)?;
    exposure.revoke();
    check(&buffer, &mut idle).map_err(|fault| idle.explain(fault))?;
    last.send(&[]).map_err(|cause| idle.failure(cause))
}

/// The client's silence counts towards `--timeout` only after `expected`.
fn next_request(server: &mut Server, idle: &mut Idle<'_>, expected: Duration) -> Result<Reply> {
    let (start, mut taken) = (Instant::now(), None);
    while server.poll(1, |_, reply| taken = Some(reply)) == 0 {
        if idle.is_due() {
            let mut waited = idle.look(&[&*server], Duration::from_millis(100));
            if start.elapsed() < expected {
                waited = waited.and_then(|()| idle.progressed());
            }
            waited.map_err(|fault| idle.explain(fault))?;
        }
    }
    Ok(taken.expect("one was handled"))
}

pub fn measure(session: &Session, mut idle: Idle<'_>, plan: Plan) -> Result<Measured> {
    let mut client = session.node.client(ECHO_NAME)?;
    let token = (client.call(&[], session.timeout)).map_err(|cause| idle.failure(cause))?;
    let mut run = Run {
        remote: client.remote()?,
        token: Token::from_bytes(token.bytes())?,
        buffer: buffer(plan.size, plan.kind == Kind::Put)?,
        plan,
    };
    announce(plan);
    let measured = (run.phase(plan.warmup, &mut idle))
        .and_then(|_| run.phase(plan.time, &mut idle))
        .and_then(|measured| check(&run.buffer, &mut idle).map(|()| measured))
        .map_err(|fault| idle.explain(fault))?;
    (client.call(&[], session.timeout)).map_err(|cause| idle.failure(cause))?;
    Ok(measured)
}

struct Run {
    remote: Remote,
    token: Token,
    buffer: Buffer,
    plan: Plan,
}

impl Run {
    fn start_batch(&mut self) -> verbus::Result<()> {
        let transfers = (0..self.plan.batch).map(|_| {
            let span = self
                .buffer
                .span_mut(..)
                .expect("all of its spans are alike");
            match self.plan.kind {
                Kind::Get => Transfer::get(self.token, 0, span),
                _ => Transfer::put(self.token, 0, span),
            }
        });
        self.remote.batch(transfers).map(drop)
    }

    /// Starts batches for `time`, and one at least. It ends when they have all completed.
    fn phase(&mut self, time: Duration, idle: &mut Idle<'_>) -> Result<Measured, Fault> {
        let transfers = (IN_FLIGHT_BYTES / self.plan.size.max(1)).min(IN_FLIGHT_TRANSFERS);
        let depth = (transfers / self.plan.batch as usize).max(2);
        let (start, mut started, mut completed) = (Instant::now(), 0, 0);
        loop {
            if started == 0 || start.elapsed() < time {
                while started < completed + depth {
                    self.start_batch().map_err(|cause| idle.fail(cause))?;
                    started += 1;
                }
            } else if completed == started {
                return Ok(Measured {
                    messages: completed as u64 * self.plan.batch,
                    lost: 0,
                    time: start.elapsed(),
                    round_trips: None,
                });
            }
            let mut outcome = Ok(());
            let count = (self.remote).poll(depth, |_, end| outcome = outcome.clone().and(end));
            outcome.map_err(|cause| idle.fail(cause))?;
            completed += count;
            match count {
                0 => idle.wait(&[&self.remote], Duration::MAX)?,
                _ => idle.progressed()?,
            }
        }
    }
}
