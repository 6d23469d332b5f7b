//! The application's end of a subscription on a network.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use verbus_proto::handshake::{Answer, Purpose};
use verbus_proto::inbound::{Delivery, Inbound};
use verbus_proto::topic::Filter;

use super::dial::Welcome;
use super::frames::Frames;
use crate::address::Address;
use crate::error::{Error, Result, protocol};
use crate::events::StreamId;
use crate::fabric::Door;
use crate::reactor::{Reactor, Ready};
use crate::reception::Reception;

/// The stream that was heard last. It outlives its connection, since it may come back.
struct Heard {
    id: StreamId,
    inbound: Inbound,
    has_ended: bool,
}

pub(crate) struct NetSubscriber {
    reactor: Rc<Reactor>,
    dial: usize,
    filter: Arc<Filter>,
    heard: Option<Heard>,
    connection: Option<(Frames, Arc<AtomicU64>)>,
    reception: Reception,
}

impl NetSubscriber {
    pub fn open(
        reactor: &Rc<Reactor>,
        address: &Address,
        patterns: Vec<String>,
        reception: Reception,
    ) -> Result<Self> {
        let (filter, listed) = (Arc::new(Filter::new(&patterns)), &reception.listed);
        let purpose = Purpose::Subscribe {
            patterns,
            age: Duration::ZERO,
            resume: None,
        };
        let dial = reactor.network().open_dial(
            &listed.site,
            address,
            Door::Stream,
            &listed.label.name,
            purpose,
        )?;
        Ok(Self {
            reactor: Rc::clone(reactor),
            dial,
            filter,
            heard: None,
            connection: None,
            reception,
        })
    }

    pub fn poll(
        &mut self,
        limit: usize,
        deliver: &mut impl FnMut(StreamId, Delivery<'_>),
    ) -> usize {
        if self
            .connection
            .as_ref()
            .is_some_and(|(frames, _)| frames.is_ready())
        {
            self.reactor.network().turn_occasionally();
        } else {
            self.reactor.network().turn();
        }
        if self.connection.is_none() {
            self.adopt();
        }
        let (Some((frames, progress)), Some(heard)) = (&mut self.connection, &mut self.heard)
        else {
            return 0;
        };
        let (mut items, mut messages, mut bytes_read, mut failure) = (0, 0, 0, None);
        while items < limit {
            let taken = match frames.next() {
                Ok(Some(record)) => heard.inbound.take(record).map_err(protocol),
                Ok(None) => break,
                Err(cause) => Err(cause),
            };
            match taken {
                Ok(Some(message @ Delivery::Message { bytes, .. })) => {
                    (messages, bytes_read) = (messages + 1, bytes_read + bytes.len());
                    deliver(heard.id, message);
                }
                Ok(Some(Delivery::End)) if std::mem::replace(&mut heard.has_ended, true) => {
                    continue;
                }
                Ok(Some(other)) => deliver(heard.id, self.reception.note(heard.id, other)),
                Ok(None) => continue,
                Err(cause) => {
                    failure = Some(cause);
                    break;
                }
            }
            items += 1;
        }
        frames.pause();
        progress.store(heard.inbound.delivered_until(), Ordering::Relaxed);
        self.reception.listed.count_received(messages, bytes_read);
        if let Some(cause) = failure {
            let (id, has_ended) = (heard.id, heard.has_ended);
            self.hang_up((!has_ended).then_some(cause));
            if !has_ended {
                deliver(id, self.reception.note(id, Delivery::Interrupted));
                items += 1;
            }
        }
        items
    }

    /// Takes the next connection. They are read one after another, so streams never mix.
    #[cold]
    fn adopt(&mut self) {
        let welcome = self.reactor.network().dials[self.dial].welcomes.pop_front();
        let Some(Welcome {
            connection,
            answer: Answer::Stream { id, next },
            progress,
        }) = welcome
        else {
            return;
        };
        let id = StreamId(id);
        self.reception.joined(id);
        match &mut self.heard {
            Some(heard) if heard.id == id => heard.inbound.resume(next),
            heard => {
                let inbound =
                    Inbound::new(Arc::clone(&self.filter), next, self.reception.len_max());
                *heard = Some(Heard {
                    id,
                    inbound,
                    has_ended: false,
                });
            }
        }
        self.connection = Some((Frames::new(&self.reactor, connection), progress));
    }

    #[cold]
    fn hang_up(&mut self, cause: Option<Error>) {
        if let Some((mut frames, _)) = self.connection.take() {
            frames.finish(cause);
            self.reactor.network().close(frames.connection, None);
        }
    }
}

impl Ready for NetSubscriber {
    fn is_ready(&self) -> bool {
        match &self.connection {
            Some((frames, _)) => frames.is_ready(),
            None => !self.reactor.network().dials[self.dial].welcomes.is_empty(),
        }
    }
}

impl Drop for NetSubscriber {
    fn drop(&mut self) {
        self.hang_up(None);
        self.reactor.network().remove_dial(self.dial);
    }
}
