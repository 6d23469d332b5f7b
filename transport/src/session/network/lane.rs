//! A server's lane on a network: it accepts clients and sorts them by service.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use verbus_proto::wire::handshake::{Answer, Hello, Purpose};

use super::Network;
use super::budget::Budget;
use super::turn::{Attempt, Owner};
use crate::config::Address;
use crate::error::Result;
use crate::events::Role;
use crate::link::ServiceId;
use crate::runtime::notifier::Notifier;
use crate::runtime::steady;
use crate::state::lane::{body_len_max, service_taken};
use crate::state::node::{NodeState, too_many_peers};
use crate::state::peer::ConnectedPeer;
use crate::state::receives::Receives;

pub struct Lane {
    pub node: Arc<NodeState>,
    listening: Attempt,
    port: u16,
    services: BTreeMap<String, usize>,
}

pub struct Service {
    lane: usize,
    /// Connections that the server has yet to take.
    pub arrivals: VecDeque<usize>,
    /// Connections that have got input since the server last ran them dry.
    pub ready: VecDeque<usize>,
    clients: usize,
    notifier: Arc<Notifier>,
    budget: Arc<Budget>,
    pub receives: Option<Arc<Receives>>,
}

impl Network {
    /// Adds a service to the node's lane, which starts listening for its first. Returns the
    /// service's key and the port.
    pub fn open_service(
        &mut self,
        node: &Arc<NodeState>,
        address: &Address,
        name: &str,
    ) -> Result<(usize, u16)> {
        let existing = self
            .lanes
            .iter()
            .find(|(_, lane)| lane.node.is_same_node(node));
        let key = existing.map_or(self.lanes.vacant_key(), |(key, _)| key);
        if !self.lanes.contains(key) {
            let (listening, port) = self.listen(
                Owner::Lane(key),
                address,
                ServiceId::Lane(address.options.lane),
            )?;
            self.lanes.insert(Lane {
                node: Arc::clone(node),
                listening,
                port,
                services: BTreeMap::new(),
            });
        }
        let lane = &mut self.lanes[key];
        if lane.services.contains_key(name) {
            return Err(service_taken(address, name));
        }
        let service = self.services.insert(Service {
            lane: key,
            arrivals: VecDeque::new(),
            ready: VecDeque::new(),
            clients: 0,
            notifier: Arc::clone(&node.notifier),
            budget: Budget::new(address.options.reassembly_len()),
            receives: None,
        });
        lane.services.insert(name.into(), service);
        Ok((service, lane.port))
    }

    pub fn remove_service(&mut self, key: usize) {
        while let Some(connection) = self.services[key].arrivals.pop_front() {
            self.close(connection, None);
        }
        for (_, connection) in &mut self.connections {
            connection.service.take_if(|(service, _)| *service == key);
        }
        let lane = self.services.remove(key).lane;
        self.lanes[lane]
            .services
            .retain(|_, service| *service != key);
        if self.lanes[lane].services.is_empty() {
            self.close_all_of(Owner::Lane(lane));
            let listening = self.lanes.remove(lane).listening;
            self.cancel(Some(listening));
        }
    }

    pub fn admit_client(
        &mut self,
        lane: usize,
        key: usize,
        hello: Hello,
    ) -> Result<Answer, Answer> {
        let (lane, connection) = (&self.lanes[lane], &mut self.connections[key]);
        let Purpose::Call { service: name } = &hello.purpose else {
            return Err(Answer::Absent(
                "there is no publisher at this address".into(),
            ));
        };
        let peer = connection.peer(Role::Client, None);
        lane.node.screen(&peer, &hello)?;
        let service_key = *lane.services.get(name).ok_or_else(|| {
            let has = lane
                .services
                .keys()
                .map(String::as_str)
                .collect::<Vec<_>>()
                .join(", ");
            Answer::UnknownService(format!("unknown service `{name}`; the server has: {has}"))
        })?;
        let (service, options) = (&mut self.services[service_key], &lane.node.address.options);
        if service.clients >= options.peers {
            return Err(too_many_peers(options.peers));
        }
        // It must be able to borrow an outbox.
        verbus_proto::memory::check(options.ring)
            .map_err(|cause| Answer::Absent(format!("the server is {cause}")))?;
        service.clients += 1;
        service.ready.reserve(service.clients);
        service.arrivals.push_back(key);
        service.notifier.mark();
        connection.notifier = Arc::clone(&service.notifier);
        connection.open(options, body_len_max(options));
        connection.budget = Some(Arc::clone(&service.budget));
        connection.receives = service.receives.clone();
        self.spares.stock(options.ring, true, false);
        // The server looks at a new client unprompted.
        connection.service = Some((service_key, true));
        connection.presence = Some(ConnectedPeer::new(
            &lane.node,
            name,
            peer,
            connection.row.clone(),
        ));
        Ok(Answer::Lane {
            lane: options.lane,
            lanes: options.lanes,
            len_max: options.max_message as u32,
            slot: 0,
            clock: steady::now(),
        })
    }

    /// Tells the connection's endpoint, and its server if it has one, that there is input.
    #[inline]
    pub fn tell_service(&mut self, key: usize) {
        self.connections[key].notifier.mark();
        if let Some((service, told @ false)) = &mut self.connections[key].service {
            *told = true;
            self.services[*service].ready.push_back(key);
        }
    }

    pub fn forget_service(&mut self, key: usize) {
        if let Some((service, _)) = self.connections[key].service.take() {
            self.services[service].clients -= 1;
            self.services[service].ready.retain(|ready| *ready != key);
        }
    }
}
