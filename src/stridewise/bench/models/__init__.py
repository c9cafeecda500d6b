"""The models that can be named, with their inputs. All but `spec` need torch."""
