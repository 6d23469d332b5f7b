//! verbus's links from one process's `malloc`'d memory into another's.

use std::ops::{Deref, DerefMut};
use std::time::Instant;

use verbus::{Access, Client, Context, Item, Node, Placed, Publisher, Region, Remote};
use verbus::{Server, Subscriber, Token};
use verbus_harness::compare::{Buffers, Side, Transfer, Window, Worker};
use verbus_harness::{Inbox, Link, Result, Size};

use crate::{NAME, TIMEOUT, VERSION, is_sent};

enum Ends {
    Streams(Publisher, Subscriber),
    /// With the deadline of every request. The replies are empty.
    Requests(Client, Server, Instant),
}

/// A stream each way or requests each way, with one buffer to send from and one to receive into.
pub struct OwnBuffers {
    ends: Ends,
    from: Region<Vec<u8>>,
    into: Region<Vec<u8>>,
    /// Whether `from` holds a message that was refused.
    is_filled: bool,
}

impl OwnBuffers {
    pub fn open(
        context: &Context,
        call: &str,
        size: usize,
        own: &Node,
        dial: impl Fn() -> Result<Node>,
    ) -> Result<Self> {
        let ends = if call == "publish" {
            let (publisher, subscriber) = (own.publisher(NAME)?, dial()?.subscriber(NAME)?);
            publisher.wait_for_subscribers(1, TIMEOUT)?;
            Ends::Streams(publisher, subscriber)
        } else {
            let (server, mut client) = (own.server(NAME)?, dial()?.client(NAME)?);
            client.wait_for_server(TIMEOUT)?;
            Ends::Requests(client, server, Instant::now() + 1000 * TIMEOUT)
        };
        let [from, into] = [(); 2].map(|()| context.register(vec![1; size]));
        let is_filled = false;
        Ok(Self {
            ends,
            from,
            into,
            is_filled,
        })
    }
}

impl Link for OwnBuffers {
    fn try_send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let Some(bytes) = self.from.get_mut() else {
            return false;
        };
        if !self.is_filled {
            fill(&mut bytes[..len]);
        }
        let body = self.from.span(..len).expect("it is free");
        self.is_filled = !is_sent(match &mut self.ends {
            Ends::Streams(publisher, _) => publisher.send_from(&[], &body),
            Ends::Requests(client, _, deadline) => {
                client.request_from(&[], &body, *deadline).map(drop)
            }
        });
        !self.is_filled
    }

    fn poll(&mut self, _: usize, inbox: &mut Inbox<impl Size>) {
        if self.into.is_free() {
            let span = self.into.span_mut(..).expect("it is free");
            let posted = match &mut self.ends {
                Ends::Streams(_, subscriber) => subscriber.receive_into(0, 0, span),
                Ends::Requests(_, server, _) => server.receive_into(0, 0, span),
            };
            posted.expect("nothing else is posted");
        }
        let mut check = |placed: Option<Placed>| {
            let (bytes, placed) = self.into.get().zip(placed).expect("memory was posted");
            inbox.message(&bytes[..placed.len]);
        };
        match &mut self.ends {
            Ends::Streams(_, subscriber) => subscriber.poll(1, |item| match item {
                Item::Message(message) => check(message.placed()),
                _ => panic!("the stream broke"),
            }),
            Ends::Requests(client, server, _) => {
                client.poll(usize::MAX, |_, reply| assert!(reply.is_ok()));
                server.poll(1, |request, reply| {
                    is_sent(reply.send(&[]));
                    check(request.placed());
                })
            }
        };
    }
}

/// Memory that its owner goes on using while it is exposed, as a C program's is.
struct Shared(Buffers);

// SAFETY: it is only an address.
unsafe impl Send for Shared {}

impl Deref for Shared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: never freed. Only registration calls this, before the harness uses the bytes.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.size) }
    }
}

impl DerefMut for Shared {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.0.start, self.0.size) }
    }
}

struct RemoteWindow(Remote, Token, Region<Shared>);

impl Window for RemoteWindow {
    fn transfer(&mut self, transfer: Transfer, offset: usize, len: usize) {
        let Self(remote, token, own) = self;
        let started = own.span_mut(..len).and_then(|span| match transfer {
            Transfer::Get => remote.get(*token, offset, span),
            Transfer::Put => remote.put(*token, offset, span),
        });
        (started.and_then(|id| remote.wait_for(id, TIMEOUT)))
            .unwrap_or_else(|cause| panic!("{cause}"));
    }

    fn progress(&mut self) {
        self.0.poll(1, |_, _| {});
    }
}

/// The timer is the client of one connection, on which the ends swap their tokens.
pub fn serve_window(
    worker: &Worker,
    context: &Context,
    transfer: Transfer,
    own: &Node,
    dial: impl Fn() -> Result<Node>,
) -> Result<()> {
    let (buffers, mut server) = (Buffers::new(worker.setup.size), own.server(NAME)?);
    let [mut exposed, local] = [0..buffers.own().start, buffers.own()].map(|range| {
        let (start, size) = (buffers.start.wrapping_add(range.start), range.len());
        context.register(Shared(Buffers { start, size }))
    });
    let (mut client, span) = (dial()?.client(NAME)?, exposed.span_mut(..)?);
    let (remote, _exposure, token) = if worker.setup.side == Side::Timer {
        client.wait_for_server(TIMEOUT)?;
        let remote = client.remote()?;
        let exposure = remote.expose_mut(span, Access::ReadWrite)?;
        let reply = client.call(&exposure.token().to_bytes(), TIMEOUT)?;
        (remote, exposure, Token::from_bytes(reply.bytes())?)
    } else {
        let mut asked = None;
        while asked.is_none() && server.wait(TIMEOUT) {
            server.poll(1, |request, reply| {
                asked = Some((Token::from_bytes(request.bytes()), reply))
            });
        }
        let (token, reply) = asked.ok_or("no token came")?;
        let remote = reply.remote();
        let exposure = remote.expose_mut(span, Access::ReadWrite)?;
        reply.send(&exposure.token().to_bytes())?;
        (remote, exposure, token?)
    };
    worker.serve_window(
        VERSION,
        RemoteWindow(remote, token, local),
        transfer,
        buffers,
    )?;
    // The other end is gone, so an orderly close would only wait for it.
    std::process::exit(0)
}
