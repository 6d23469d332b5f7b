//! One message and its echo over RC, on `verbus-cm` alone.
//!
//! ```sh
//! cargo run -p verbus-cm --example echo listen 192.0.2.1:7000   # on one host
//! cargo run -p verbus-cm --example echo dial 192.0.2.1:7000     # on another
//! ```

use std::collections::HashMap;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use verbus_cm::error::{Result, failed, lost, not_locked};
use verbus_cm::rc::{Listener, ListenerEvent};
use verbus_cm::{Config, Manager, ManagerEvent, QueueSource, Queues, Receives};
use verbus_mempool::SizeClass;
use verbus_verbs::{
    Access, CompletionBatch, ConnectedPeer, Cq, Device, Pd, RecvQueue, SendQueue, Srq, Status,
};

const DEPTH: u32 = 8;
const RECEIVE_LEN: u32 = 1024;

/// The queues of this program's one connection, made once its device is known.
#[derive(Default)]
struct OneConnection(Option<(Arc<Queues>, RecvQueue)>);

impl QueueSource for OneConnection {
    type Tag = ();

    fn queues(&mut self, device: &Arc<Device>, _is_xrc: bool, (): &()) -> Result<Arc<Queues>> {
        if let Some((queues, _)) = &self.0 {
            return Ok(Arc::clone(queues));
        }
        let pd = Pd::new(device).map_err(failed)?;
        let srq = Srq::new(&pd, DEPTH).map_err(failed)?;
        let (size, count) = (RECEIVE_LEN, DEPTH);
        let pool = pd.pool(&[SizeClass { size, count }], Access::Local);
        let (mut pool, mut receives) = (pool.map_err(not_locked)?, RecvQueue::shared(srq.clone()));
        std::iter::from_fn(|| pool.take(0)).for_each(|buffer| receives.receive(buffer));
        receives.flush().map_err(failed)?;
        let queues = Arc::new(Queues {
            id: 0,
            cq: Cq::new(device, 2 * DEPTH).map_err(failed)?,
            pd,
            receives: Receives::Shared(srq),
            xrc: None,
            receive_len: RECEIVE_LEN,
            send_depth: DEPTH,
            connections_max: 1,
            connections: Default::default(),
        });
        self.0 = Some((Arc::clone(&queues), receives));
        Ok(queues)
    }
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (role, address): (_, SocketAddr) = match &arguments[..] {
        [role, address] if role == "listen" || role == "dial" => (role, address.parse()?),
        _ => return Err("usage: echo listen|dial IP:PORT".into()),
    };
    let config = Arc::new(Config {
        inline: 64,
        ..Config::default()
    });
    let mut manager = Manager::new(OneConnection::default(), Arc::default())?;
    let mut listener = (role == "listen")
        .then(|| Listener::bind(address, &config))
        .transpose()?;
    match &listener {
        Some(listener) => println!("listening on {}", listener.address()),
        None => manager.dial(address, 0, Arc::clone(&config), ()),
    }
    let (mut senders, mut batch) = (HashMap::new(), CompletionBatch::default());
    // A program that would rather sleep waits on the descriptors and deadlines of both.
    loop {
        let request = listener.as_mut().and_then(|it| it.poll(Instant::now()));
        if let Some(ListenerEvent::Request(request)) = request {
            manager.accept(request, Arc::clone(&config), ());
        }
        while let Some(event) = manager.poll(Instant::now()) {
            match event {
                ManagerEvent::SendQp(slot, qp, ..) => _ = senders.insert(slot, SendQueue::new(qp)),
                ManagerEvent::Connected(slot, connected) => {
                    println!("connected to {}", connected.remote);
                    if let Some(sender) = senders.get_mut(&slot).filter(|_| connected.sends_first) {
                        sender.send_inline(b"hello", &ConnectedPeer)?;
                    }
                }
                ManagerEvent::Ended(slot, reason) => {
                    println!("ended: {reason}");
                    manager.release(slot);
                }
                ManagerEvent::Released(_) => return Ok(()),
                ManagerEvent::ReceivesExhausted(_) => eprintln!("the peer sends too much"),
                ManagerEvent::DialFailed((), error) => return Err(error.into()),
                ManagerEvent::Warning((), warning) => eprintln!("{warning}"),
            }
        }
        let (Some((queues, receives)), Some((&slot, sender))) =
            (&mut manager.source().0, senders.iter_mut().next())
        else {
            continue;
        };
        let mut completions = queues.cq.poll(&mut batch)?.iter();
        let Some(completion) = completions.find(|it| it.is_receive()) else {
            continue;
        };
        let buffer = receives.complete(completion);
        if let Some(buffer) = buffer.filter(|_| completion.status() == Status::SUCCESS) {
            let message = &buffer[..completion.byte_len()];
            println!("received {}", message.escape_ascii());
            manager.confirm(slot);
            match listener {
                Some(_) => sender.send_inline(message, &ConnectedPeer)?,
                None => manager.disconnect(slot, lost("the echo came back")),
            }
        }
    }
}
