//! What every subscriber counts and reports, whatever its fabric.

use verbus_proto::inbound::Delivery;

use crate::counters::{Counter, Row};
use crate::error::{Error, passed_over};
use crate::events::{Event, StreamId};
use crate::site::Listed;

pub(crate) struct Reception {
    pub listed: Listed,
    /// The stream that ended or was lost last, until another connection follows it.
    finished: Option<StreamId>,
    /// Streams that have ended or been lost, less the connections that have followed.
    vacancies: u64,
    last_warning: Option<Error>,
}

impl Reception {
    pub fn new(listed: Listed) -> Self {
        Self {
            listed,
            finished: None,
            vacancies: 0,
            last_warning: None,
        }
    }

    pub fn len_max(&self) -> usize {
        self.listed.site.address.options.max_message
    }

    /// Notes that the subscriber starts to read `stream`, or goes on with it.
    pub fn joined(&mut self, stream: StreamId) {
        if self.vacancies > 0 {
            self.vacancies -= 1;
            self.listed.row.add(Counter::Reconnects, 1);
        }
        if let Some(previous) = self.finished.take().filter(|previous| *previous != stream) {
            self.listed
                .site
                .report(Event::Restarted { previous, stream });
        }
    }

    /// Notes anything but a message, and returns it as the application is to see it. `row` is the
    /// publisher's.
    #[cold]
    pub fn note<'a>(
        &mut self,
        row: &Row,
        stream: StreamId,
        delivery: Delivery<'a>,
    ) -> Delivery<'a> {
        let site = &self.listed.site;
        match delivery {
            Delivery::TooLarge { sequence, len } => {
                let cause = passed_over(len, self.len_max());
                site.warn_once(&mut self.last_warning, cause.at(&site.address));
                return self.note(
                    row,
                    stream,
                    Delivery::Gap {
                        first: sequence,
                        count: 1,
                    },
                );
            }
            Delivery::Gap { count, .. } => row.add(Counter::Lost, count),
            Delivery::End => {
                (self.finished, self.vacancies) = (Some(stream), self.vacancies + 1);
                site.report(Event::StreamEnded(stream));
            }
            Delivery::Interrupted => {
                (self.finished, self.vacancies) = (Some(stream), self.vacancies + 1)
            }
            Delivery::Message { .. } => {}
        }
        delivery
    }
}
